# Runs each stage of .ci/run as a job of its own. That script says what the stages check.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      stages: ${{ steps.list.outputs.stages }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        run: echo "stages=$(bash .ci/run --list | jq -Rnc '[inputs]')" >>"$GITHUB_OUTPUT"

  stage:
    name: ${{ matrix.stage }}
    needs: list
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        stage: ${{ fromJSON(needs.list.outputs.stages) }}
    container:
      # The formatting and the ABI baseline come from this release's clang-format and gcc.
      image: debian:12
      # Docker's default filter refuses io_uring. The init process reaps the children of killed tests.
      options: --security-opt seccomp=unconfined --init
    env:
      CCACHE_MAXSIZE: 300M
      CCACHE_COMPILERCHECK: content
    steps:
      - uses: actions/checkout@v5
      - name: Cache compiled objects
        uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ matrix.stage }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.stage }}-
      - name: Cache Python environments
        uses: actions/cache@v4
        with:
          path: |
            build-ci/venv*
            build-ci/cuda
          key: python-${{ matrix.stage }}-${{ hashFiles('pyproject.toml') }}
      - run: bash .ci/run ${{ matrix.stage }}
