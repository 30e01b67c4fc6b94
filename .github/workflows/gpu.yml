# Not on pull requests: those from forks would run strangers' code on the self-hosted runner.
name: GPU
on: [push, workflow_dispatch]

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    env:
      MIRCUDA_REQUIRE_GPU: "1"
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
      - run: scripts/sanitize-gpu
