name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # For nvcc. The runner has no GPU, so the kernels are compiled and their tests are skipped.
    container: nvidia/cuda:13.0.2-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      # git comes first, because .ci/run also installs the package from the repository.
      - run: apt-get update && apt-get install --yes --no-install-recommends git g++ make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
