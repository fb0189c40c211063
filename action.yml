name: rankwise history
description: Store benchmark results, and fail on real regressions only.
inputs:
  results:
    description: Files, folders or globs of results to add, one a line.
    default: ""
  suite:
    description: A suite to run, in TOML.
    default: ""
  only:
    description: The id of the one job of that suite to run.
    default: ""
  store:
    description: A folder or an fsspec URL, such as s3://bucket/history.
    default: ""
  server:
    description: A rankwise server to upload to, in place of a store.
    default: ""
  token:
    description: The runner's token for that server.
    default: ""
  private:
    description: Whether to mark the results as private.
    default: "false"
  judge:
    description: Whether to compare a pull request with its merge base, or else check the branch. It needs the store.
    default: "true"
outputs:
  report:
    description: The path of the report, in Markdown.
    value: ${{ steps.judge.outputs.report }}
runs:
  using: composite
  steps:
    - name: Find Python
      id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12" # the runner's own may be too old for rankwise
        update-environment: false # the benchmarks keep the Python that the workflow chose
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/rankwise"
        "$RUNNER_TEMP/rankwise/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[history,remote]"
    - name: Record
      shell: bash
      env:
        RANKWISE_STORE: ${{ inputs.store }}
        RANKWISE_TOKEN: ${{ inputs.token }}
        RESULTS: ${{ inputs.results }}
        SUITE: ${{ inputs.suite }}
        ONLY: ${{ inputs.only }}
        SERVER: ${{ inputs.server }}
        PRIVATE: ${{ inputs.private }}
      run: |
        rankwise="$RUNNER_TEMP/rankwise/bin/rankwise"
        options=("--server=$SERVER")
        if [ "$PRIVATE" != false ]; then options+=(--private); fi
        if [ -n "$RESULTS" ]; then
          files=()
          while read -r line; do if [ -n "$line" ]; then files+=("$line"); fi; done <<< "$RESULTS"
          "$rankwise" history add "${options[@]}" -- "${files[@]}"
        fi
        if [ -n "$SUITE" ]; then "$rankwise" history run "${options[@]}" "--only=${ONLY:-*}" -- "$SUITE"; fi
    - name: Judge
      id: judge
      if: inputs.judge == 'true' && inputs.server == ''
      shell: bash
      env:
        RANKWISE_STORE: ${{ inputs.store }}
      run: |
        rankwise="$RUNNER_TEMP/rankwise/bin/rankwise"
        report="$RUNNER_TEMP/rankwise.md"
        echo "report=$report" >> "$GITHUB_OUTPUT"
        status=0
        if [ -n "${GITHUB_BASE_REF:-}" ]; then
          "$rankwise" history compare --fail -- "origin/$GITHUB_BASE_REF" HEAD > "$report" || status=$?
        else
          "$rankwise" history check | sed 's/^/    /' > "$report" || status=$?
        fi
        tee -a "$GITHUB_STEP_SUMMARY" < "$report"
        exit "$status"
