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
  # The runners have no GPU, so the GPU tests are skipped.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: make test

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - {target: cpu, extra: gpu}
          - {target: gpu, extra: gpu}
          - {target: gpu, extra: rtx}
    steps:
      - uses: actions/checkout@v6
      - run: >-
          docker build --target ${{ matrix.target }} --build-arg GPU_EXTRA=${{ matrix.extra }}
          --tag framelane .
      - run: docker run --rm framelane --version
