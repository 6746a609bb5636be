name: mambatile
description: Check a repository's GPU kernels against float64, and gate their speed on its stored baselines.

inputs:
  working-directory:
    description: The project's folder, which has [tool.mambatile] in its pyproject.toml.
    default: .
  install:
    description: pip's arguments for the project. By default it is installed if its pyproject.toml or setup.py builds it.
    default: ""
  arguments:
    description: Those of `mambatile run`. Quotes group words, and nothing is expanded.
    default: ""
  command:
    description: What to call in the place of `mambatile run`. It brings its own mambatile, and takes its turn on the GPU.
    default: ""
  accept:
    description: A reason. With one, the run is accepted as a baseline, for the action `propose` to offer.
    default: ""
  allow-slower:
    description: Whether `accept` stores a run that is worse than the best one accepted so far.
    default: "false"
  allow-fewer:
    description: Whether `accept` drops measurements that only the present baseline has.
    default: "false"
  artifact:
    description: The name under which the run file and the reports are uploaded.
    default: mambatile

outputs:
  status:
    description: The exit status. 0 passed, 1 wrong or slower, 2 could not judge, 3 too noisy.
    value: ${{ steps.run.outputs.status }}

runs:
  using: composite
  steps:
    - name: Turn a fork's code away from a self-hosted runner
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ORIGIN: ${{ github.event.pull_request.head.repo.full_name }}
      run: |
        rm -rf results/action
        case $RUNNER_ENVIRONMENT/$GITHUB_EVENT_NAME in
          */pull_request_target) ;;
          github-hosted/* | */push | */schedule | */workflow_dispatch | */merge_group | */release) exit 0 ;;
          */pull_request) [ "$ORIGIN" = "$GITHUB_REPOSITORY" ] && exit 0 ;;
        esac
        echo "::error::This $GITHUB_EVENT_NAME event may bring a fork's code, so nothing was installed or run."
        exit 2

    - name: Install
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INSTALL: ${{ inputs.install }}
        COMMAND: ${{ inputs.command }}
      run: | # zizmor: ignore[github-env] the path is fixed
        if [ -z "$INSTALL" ] && { [ -f setup.py ] || grep -qs '^\[\(project\|build-system\)\]' pyproject.toml; }; then
          INSTALL='--editable .'
        fi
        own=("$GITHUB_ACTION_PATH")
        [ -z "$COMMAND" ] || own=()
        python3 -m venv --clear "$RUNNER_TEMP/mambatile"
        xargs "$RUNNER_TEMP/mambatile/bin/pip" install --quiet "${own[@]}" <<< "$INSTALL"
        echo "$RUNNER_TEMP/mambatile/bin" >> "$GITHUB_PATH"

    - name: Check and measure
      id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        COMMAND: ${{ inputs.command }}
        ARGUMENTS: ${{ inputs.arguments }}
        REASON: ${{ inputs.accept }}
      run: |
        xargs printf '%s\0' <<< "${COMMAND:-mambatile run} $ARGUMENTS" > "$RUNNER_TEMP/mambatile-words"
        mapfile -d '' words < "$RUNNER_TEMP/mambatile-words"
        # Jobs that share a GPU take turns, by the lock that `nox -- --wait-for-gpu` holds too.
        gpu=${CUDA_VISIBLE_DEVICES-0}
        gpu=${gpu%%,*}
        [ -n "$COMMAND" ] || words=(flock --close "${TMPDIR:-/tmp}/mambatile-gpu-${gpu//[^A-Za-z0-9-]/_}.lock" "${words[@]}")
        status=0
        "${words[@]}" --out results/action || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        # A slower run may be proposed. `accept` refuses one that is wrong, incomplete or noisy.
        [ -n "$REASON" ] || exit "$status"

    - name: Accept the run
      if: inputs.accept != ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        REASON: ${{ inputs.accept }}
        SLOWER: ${{ inputs.allow-slower == 'true' && 'yes' || '' }}
        FEWER: ${{ inputs.allow-fewer == 'true' && 'yes' || '' }}
      run: |
        mambatile accept results/action/run.json "--reason=$REASON" ${SLOWER:+--allow-slower} ${FEWER:+--allow-fewer} |
          tee "$RUNNER_TEMP/mambatile-accepted"
        baseline=$(sed -n 's/^Accepted [0-9]* measurements\? as //p' "$RUNNER_TEMP/mambatile-accepted")
        git add --force -- "$baseline"
        git diff --cached --no-relative -- "$baseline" > results/action/baseline.patch

    - name: Show the report
      id: report
      if: ${{ !cancelled() }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: |
        mkdir -p results/action
        cd results/action || exit
        cp report.md summary.md || echo "### Cannot judge: the job ended without a report." > summary.md
        cat summary.md >> "$GITHUB_STEP_SUMMARY"
        echo "folder=$PWD" >> "$GITHUB_OUTPUT"

    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.report.outputs.folder }}
        overwrite: true
