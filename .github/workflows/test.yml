name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    if: github.event_name == 'push' || github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      # The tests make namespaces, cgroups and mounts.
      - name: make test
        run: sudo -E env "PATH=$PATH" "HOME=$HOME" .ci/run

  # The nightly `make test-all` has one job for each suite, because together they outlast a job's time limit.
  suites:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - id: list
        run: echo "names=$(make -s list-suites | jq -cR 'split(" ")')" >>"$GITHUB_OUTPUT"

  test-all:
    needs: suites
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.suites.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # test-upgrade builds the last release from the history.
          fetch-depth: 0
      - uses: ./.github/actions/rust
      - if: matrix.suite != 'test-cgroup-v2'
        run: sudo -E env "PATH=$PATH" "HOME=$HOME" make test-all SUITES=${{ matrix.suite }}
      # This suite boots Debian's kernel on the host's /usr, so its host must be Debian.
      - if: matrix.suite == 'test-cgroup-v2'
        run: >-
          docker run --privileged --volume /var/lib/docker --volume "$PWD:/src" --workdir /src rust:1-bookworm
          make test-all SUITES=${{ matrix.suite }}

  deny:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: EmbarkStudios/cargo-deny-action@v2
