name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/lint

  test:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.14"]
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The tests use Debian's browsers. `--init` reaps the processes that some tests orphan.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
      - run: .ci/install-system-packages
      # The container runs as root, and Firefox and git both refuse another user's folder.
      - run: chown -R root "$HOME" .
      - run: scripts/test --durations=10

  newer-pair:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: python:3.11-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
      - run: .ci/install-system-packages
      - run: .ci/install-pair
      - run: .ci/test-pair
