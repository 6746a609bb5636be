# Checks and times this repository's kernels. Set the variable GPU_RUNNER to the label of your self-hosted runners.
# Until then the kernels are checked on a CPU alone. Start this workflow by hand to propose a baseline.
name: mambatile

on:
  push:
    branches: [main, master]
  pull_request:
  workflow_dispatch:
    inputs:
      reason:
        description: Why the baseline moves
        type: string
        required: true
      allow-slower:
        description: Store a run that is worse than the best one accepted so far
        type: boolean
        default: false
      allow-fewer:
        description: Drop measurements that only the present baseline has
        type: boolean
        default: false

permissions: {}

concurrency:
  group: mambatile-${{ github.event_name }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  cpu:
    name: Without a GPU
    if: vars.GPU_RUNNER == ''
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: OWNER/mambatile@COMMIT
        with:
          working-directory: "."

  gpu:
    name: On the GPU
    # No fork's code reaches your runner.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER }}"]
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: OWNER/mambatile@COMMIT
        with:
          working-directory: "."
          arguments: --require-gpu ${{ !inputs.reason && '--require-baseline' || '' }}
          accept: ${{ inputs.reason }}
          allow-slower: ${{ inputs.allow-slower }}
          allow-fewer: ${{ inputs.allow-fewer }}

  # The two jobs that can write run none of this repository's code.
  comment:
    name: Update the comment
    needs: [cpu, gpu]
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      pull-requests: write # for the comment
    steps:
      - uses: OWNER/mambatile/actions/comment@COMMIT

  propose:
    name: Propose the baseline
    needs: gpu
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: write # for the branch
      pull-requests: write # for the pull request
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: OWNER/mambatile/actions/propose@COMMIT
        with:
          reason: ${{ inputs.reason }}
          baselines: "baselines"
