# One grid on one stack: measured in shards on the self-hosted runners, then judged on a hosted one.
# This is the only file that names a self-hosted runner. See docs/ci.md.
name: GPU grid

on:
  workflow_call:
    inputs:
      grid:
        type: string
        required: true
      stack:
        type: string
        default: disclosed
      check:
        description: The equivalence suite. "main" is the main job's, "whole" draws from a new seed, "none" is left out.
        type: string
        default: main
      proposal:
        description: Whether a shard that could not become a baseline fails, so that a re-run measures it again.
        type: boolean
        default: false
      blocking:
        description: Whether a run that does not pass, or has no baseline, fails the workflow.
        type: boolean
        default: true
      confirm:
        description: Whether a slower case takes turns with the baseline's commit before it fails.
        type: boolean
        default: false

permissions: {}

jobs:
  measure:
    name: Shard ${{ matrix.shard }}
    if: >-
      vars.GPU_RUNNER != '' &&
      (contains(fromJSON('["push", "schedule", "workflow_dispatch"]'), github.event_name) ||
      (github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository))
    strategy:
      fail-fast: false
      matrix:
        # These grids have too few cases to split.
        shard: >-
          ${{ fromJSON(!contains(fromJSON('["convdecode", "convprefill", "convstep", "dtypes", "layer", "layergrad", "normgrad"]'), inputs.grid) &&
          vars.GPU_SHARDS || '[1]') }}
    runs-on: [self-hosted, linux, "${{ vars.GPU_RUNNER }}"]
    timeout-minutes: 120
    env:
      # The serving grids have the engines for peers.
      STACK: >-
        ${{ inputs.stack == 'disclosed' && (inputs.grid == 'serving' || inputs.grid == 'convprefill' ||
        endsWith(inputs.grid, 'decode')) && 'engines' || inputs.stack }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: ${{ inputs.confirm && '0' || '1' }} # 0 brings the baseline's commit
      - name: Check and measure
        uses: ./ # zizmor: ignore[self-repository] actionlint 1.7.12 rejects $/
        continue-on-error: ${{ !inputs.blocking }}
        with:
          install: --constraint suites/stacks/disclosed-cpu.txt nox
          # The stacks live outside the checkout, which every job wipes.
          command: nox -s run --envdir "${{ runner.tool_cache }}/mambatile" --
          arguments: >-
            --stack "${{ env.STACK }}" --require-gpu --wait-for-gpu --grid "${{ inputs.grid }}"
            ${{ vars.GPU_CONV1D && '--with causal-conv1d==1.7.0' || '' }}
            --shard ${{ matrix.shard }}/${{ strategy.job-total }} ${{ inputs.confirm && '--confirm' || '' }}
            ${{ inputs.check == 'none' && '--no-check' || '' }}
            ${{ inputs.check == 'whole' && format('--examples 100 --seed {0}', github.run_number) || '' }}
          artifact: shard-${{ inputs.stack }}-${{ inputs.grid }}-${{ matrix.shard }}
      - name: See that it could become a baseline
        if: inputs.proposal
        run: >-
          nox -s accept --envdir "$RUNNER_TOOL_CACHE/mambatile" -- --stack files results/action/run.json --dry-run

  verdict:
    name: Verdict
    needs: measure
    # Also after a shard has failed or was lost: `merge` says which.
    if: ${{ !cancelled() && needs.measure.result != 'skipped' }}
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
          pattern: shard-${{ inputs.stack }}-${{ inputs.grid }}-*
          path: results/shards
      - name: Merge and judge
        id: merge
        continue-on-error: ${{ !inputs.blocking }}
        env:
          REQUIRED: ${{ inputs.blocking && 'yes' || '' }}
        run: >-
          nox -s merge -- --stack files results/shards --out results/merged --summary results/merged/summary.md
          ${REQUIRED:+--require-baseline}
      - name: Warn
        if: ${{ !inputs.blocking && steps.merge.outcome == 'failure' }}
        run: echo "::warning::The run did not pass, which blocks nothing here. The job summary says why."
      - name: Show the report
        if: ${{ !cancelled() }}
        run: cat results/merged/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: report-${{ inputs.stack }}-${{ inputs.grid }}
          path: results/merged
          overwrite: true
