name: mambatile comment
description: Keep one comment on a pull request up to date with a run's report. It needs `pull-requests` to be `write`.

inputs:
  artifact:
    description: The artifact that has the report. Each name has a comment of its own.
    default: mambatile

runs:
  using: composite
  steps:
    - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
      continue-on-error: true # an earlier commit's verdict must not stay up
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/mambatile-comment
    - name: Post the report
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        NUMBER: ${{ github.event.pull_request.number }}
        ARTIFACT: ${{ inputs.artifact }}
      run: |
        summary=$RUNNER_TEMP/mambatile-comment/summary.md
        body=$RUNNER_TEMP/mambatile-body.md
        # Every workflow comments as the same user, so ours is found by its first line.
        marker="<!-- mambatile: ${ARTIFACT//[^A-Za-z0-9._-]/_} -->"
        {
          echo "$marker"
          if [ -s "$summary" ]; then head -c 60000 "$summary"; else echo "### Cannot judge: the job ended without a report."; fi
          printf '\n[Logs and the full report](%s)\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
        } > "$body"
        ours=$(gh api --paginate "repos/$GITHUB_REPOSITORY/issues/$NUMBER/comments" \
          --jq ".[] | select(.user.login == \"github-actions[bot]\" and (.body | startswith(\"$marker\"))) | .id")
        if [ -n "$ours" ]; then
          gh api --silent --method PATCH "repos/$GITHUB_REPOSITORY/issues/comments/${ours##*$'\n'}" --field "body=@$body"
        else
          gh api --silent "repos/$GITHUB_REPOSITORY/issues/$NUMBER/comments" --field "body=@$body"
        fi
