# Copy this to .github/workflows/. It expects rankwise as a submodule at tools/rankwise, and a suite.toml.
name: Benchmarks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  STORE: s3://my-bucket/history
  AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
  AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - id: plan
        run: |
          pipx install './tools/rankwise[history]'
          matrix=$(rankwise history run suite.toml --github-matrix)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"
  run:
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.device == 'cuda' && 'self-hosted' || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install . # whatever the benchmarks need
      - uses: ./tools/rankwise
        with:
          suite: suite.toml
          only: ${{ matrix.id }}
          store: ${{ env.STORE }}
          judge: "false"
  judge:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
          fetch-depth: 0 # to find the merge base
      - id: history
        uses: ./tools/rankwise
        with:
          store: ${{ env.STORE }}
      - if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
          REPORT: ${{ steps.history.outputs.report }}
        run: gh pr comment "$NUMBER" --body-file "$REPORT" --edit-last --create-if-none
