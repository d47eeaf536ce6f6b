name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 55
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The tests install four versions of torch, each with its CUDA libraries.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: bash .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"  # torch's CUDA libraries would be stored twice
