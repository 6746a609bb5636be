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

  # It checks nothing out, so the token that can write never meets the code under test.
  comment:
    name: Update the comment
    needs: quick
    if: ${{ !cancelled() && github.event_name == 'pull_request' && needs.quick.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      pull-requests: write # for the comment
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        continue-on-error: true # an earlier commit's verdict must not stay up
        with:
          name: report-disclosed-quick
      - name: Post the report
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          [ -s summary.md ] || echo "### Cannot judge: the job ended without a report." > summary.md
          echo "[Logs and the full report]($GITHUB_SERVER_URL/$GH_REPO/actions/runs/$GITHUB_RUN_ID)" >> summary.md
          # Every workflow comments as the same user, so ours is found by its first line.
          marker='<!-- mambatile: quick grid -->'
          printf '%s\n' "$marker" | cat - summary.md > body.md
          ours=$(gh api --paginate "repos/$GH_REPO/issues/$NUMBER/comments" \
            --jq ".[] | select(.user.login == \"github-actions[bot]\" and (.body | startswith(\"$marker\"))) | .id")
          if [ -n "$ours" ]; then
            gh api --silent --method PATCH "repos/$GH_REPO/issues/comments/${ours##*$'\n'}" --field body=@body.md
          else
            gh api --silent "repos/$GH_REPO/issues/$NUMBER/comments" --field body=@body.md
          fi
