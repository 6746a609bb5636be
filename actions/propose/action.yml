name: mambatile propose
description: >-
  Open a pull request with the baselines that an earlier job accepted. It needs a checkout, and `contents` and
  `pull-requests` to be `write`. It runs only git and gh, so that token never meets an installed package.

inputs:
  reason:
    description: Why the baseline moves.
    required: true
  artifact:
    description: The artifact that has baseline.patch and summary.md.
    default: mambatile
  baselines:
    description: The folder of baselines, from the top of the repository. The patch can change nothing else.
    default: baselines

runs:
  using: composite
  steps:
    - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/mambatile-proposal
    - name: Push a branch and propose it
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        REASON: ${{ inputs.reason }}
        BASELINES: ${{ inputs.baselines }}
      run: |
        proposal=$RUNNER_TEMP/mambatile-proposal
        branch=baseline/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT
        title='Move the baseline'
        git switch --create "$branch"
        git apply --index --include="$BASELINES/*.json" "$proposal/baseline.patch"
        if git diff --cached --quiet; then
          echo "::error::The patch has no baseline in the folder that the input baselines names."
          exit 2
        fi
        git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
          commit --message "$title" --message "$REASON"
        gh auth setup-git
        git push origin "$branch"
        {
          printf '%s\n\nAgainst the present baseline:\n\n' "$REASON"
          head -c 60000 "$proposal/summary.md"
        } > "$RUNNER_TEMP/mambatile-body.md"
        gh pr create --base "$GITHUB_REF_NAME" --head "$branch" --title "$title" --body-file "$RUNNER_TEMP/mambatile-body.md"
