channels:
  - conda-forge
dependencies:
  - python=3.13
  # The CUDA build would not fit in Binder's image. This must be the torch of constraints.txt.
  - pytorch-cpu=2.14.1
  - pip
