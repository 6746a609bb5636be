name: Propose a baseline

on:
  workflow_dispatch:
    inputs:
      grid:
        description: The grid to measure
        type: choice
        options: [all, quick, published, models, options, grad, step, norm, normgrad]
      reason:
        description: Why the baseline moves
        type: string
        required: true
      allow-fewer:
        description: Drop measurements that only the present baseline has
        type: boolean
        default: false
      allow-slower:
        description: Store a run that is worse than the best one accepted so far
        type: boolean
        default: false

permissions: {}

jobs:
  grid:
    name: Measure ${{ matrix.grid }}
    strategy:
      fail-fast: false
      matrix:
        grid: >-
          ${{ fromJSON(inputs.grid == 'all' &&
          '["quick", "published", "models", "options", "dtypes", "grad", "step", "norm", "normgrad", "conv", "convgrad", "convstep", "layer", "layergrad", "serving", "decode", "convprefill", "convdecode"]' ||
          format('["{0}"]', inputs.grid)) }}
    uses: ./.github/workflows/gpu-grid.yml # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
    with:
      grid: ${{ matrix.grid }}
      blocking: false # a slower run may be proposed
      proposal: true
    permissions:
      contents: read

  accept:
    name: Accept
    needs: grid
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: python -m pip install --quiet --constraint suites/stacks/disclosed-cpu.txt nox
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: report-disclosed-*
          path: results/grids
      - name: Accept the runs
        env:
          REASON: ${{ inputs.reason }}
          FEWER: ${{ inputs.allow-fewer && 'yes' || '' }}
          SLOWER: ${{ inputs.allow-slower && 'yes' || '' }}
        run: |
          shopt -s globstar
          for run in results/grids/**/run.json; do
            nox -s accept -- --stack files "$run" "--reason=$REASON" ${FEWER:+--allow-fewer} ${SLOWER:+--allow-slower}
            # A pull request's body holds 65,536 characters, so it gets each verdict, and the jobs the reports.
            head -n 5 "${run%run.json}summary.md" >> results/summary.md
            echo >> results/summary.md
          done
          git add baselines
          git diff --cached > results/baseline.patch
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: proposal
          path: |
            results/baseline.patch
            results/summary.md
          overwrite: true

  propose:
    name: Open the pull request
    needs: accept
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: write # for the branch
      pull-requests: write # for the pull request
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./actions/propose # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
        with:
          artifact: proposal
          reason: ${{ inputs.reason }}
