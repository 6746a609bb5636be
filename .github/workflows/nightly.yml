name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  grids:
    name: ${{ matrix.grid }} on ${{ matrix.stack }}
    if: vars.GPU_RUNNER != ''
    strategy:
      fail-fast: false
      matrix:
        stack: [disclosed, latest]
        grid: [quick, published, models, options, dtypes, grad, step, norm, normgrad, conv, convgrad, convstep, layer, layergrad, serving, decode, convprefill, convdecode]
    uses: ./.github/workflows/gpu-grid.yml # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
    with:
      grid: ${{ matrix.grid }}
      stack: ${{ matrix.stack }}
      check: ${{ matrix.grid == 'quick' && 'whole' || 'none' }}
      # `latest` is held against the nearest stack's baseline, as an early warning.
      blocking: ${{ matrix.stack == 'disclosed' }}
      confirm: ${{ matrix.stack == 'disclosed' }}
    permissions:
      contents: read

  numbers:
    name: ${{ matrix.session }} without a GPU
    strategy:
      fail-fast: false
      matrix:
        session: [check, mutate, engines, slow]
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    permissions:
      contents: read
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }} # optional, as in ci.yml
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: python -m pip install --quiet --constraint suites/stacks/disclosed-cpu.txt nox
      - name: Check many cases, from a new seed each night
        if: matrix.session == 'check'
        run: nox -s check -- --examples 2000 --seed "$GITHUB_RUN_NUMBER"
      - name: Hold our adapters to the engines' own kernels, and check those
        if: matrix.session == 'engines'
        run: |
          nox -s tests -- --stack engines suites/unit/integrations/test_engines.py
          nox -s check -- --stack engines --impl vllm --impl sglang --examples 20
      - name: Run the slow tests
        if: matrix.session == 'slow'
        run: nox -s tests -- -m slow
      - name: Check that planted faults are found
        if: matrix.session == 'mutate'
        run: nox -s mutate
