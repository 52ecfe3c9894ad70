# Finds out what ExecuTorch's next release will break, before it is released.
name: ExecuTorch nightly

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      image: python:3.11-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v5
      - run: .ci/install-system-packages
      - id: install
        name: Install the nightly builds
        env:
          NIGHTLY_INDEX_URL: ${{ vars.NIGHTLY_INDEX_URL }}
        run: |
          .ci/install-pair --prerelease allow --index-strategy unsafe-best-match \
            --index "${NIGHTLY_INDEX_URL:?set this repository variable: see CONTRIBUTING.md}" \
            'executorch[ethos-u]' torch
          # An index with no nightly would otherwise leave the latest release to be tested.
          .venv-next/bin/python -m pip freeze | grep '^executorch==.*dev'
      - name: Run the both_pairs tests
        # The override lifts the package's upper bounds, which would downgrade the nightlies.
        run: |
          .venv-next/bin/python -m pip freeze | grep -E '^(executorch|torch)==' > "$RUNNER_TEMP/pair.txt"
          UV_OVERRIDE="$RUNNER_TEMP/pair.txt" .ci/test-pair
      - if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: .venv-next/bin/et-explorer doctor
