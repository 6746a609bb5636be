name: GPU

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

# A new push ends its pull request's earlier run. On main, every commit is measured.
concurrency:
  group: gpu-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  quick:
    name: Quick grid
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    uses: ./.github/workflows/gpu-grid.yml # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
    with:
      grid: quick
    permissions:
      contents: read

  # It takes the action from the base branch, so the token that can write never meets the code under test.
  comment:
    name: Update the comment
    needs: quick
    if: ${{ !cancelled() && github.event_name == 'pull_request' && needs.quick.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write # for the comment
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          ref: ${{ github.event.pull_request.base.sha }}
          sparse-checkout: actions
      - uses: ./actions/comment # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
        with:
          artifact: report-disclosed-quick
