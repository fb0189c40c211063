// One series over its commits, with its levels and changes.

const CHANGE_TONES = { regression: "pause", failure: "pause", improvement: "communication", machine: "unknown", change: "host" };

async function seriesView(index) {
  const series = index.series.find((each) => each.id === asked("series") && each.points);
  if (!series) return headline("No such series", "The link may be from another store or branch.");
  const own = (await load(`series/${series.id.slice(0, 2)}`))[series.id];
  const commits = own.commits.map((at) => index.commits[at]);
  const better = { 1: "Lower is better.", "-1": "Higher is better.", 0: "" }[series.worse];
  headline(`${series.model}: ${series.metric}`, `${[series.suite, about(series), series.arch].filter(Boolean).join(", ")}. ${better}`);
  const format = (value) => amount(value, series.unit);
  const outcome = (at) => (own.commits[at] in own.failures
    ? `${own.passed[at] ? "passed, and also " : ""}failed: ${own.failures[own.commits[at]]}`
    : own.values[at] === null ? "passed" : "");
  const events = Object.values(index.events).flat().filter((event) => index.series[event.series] === series && event.kind in CHANGE_TONES);
  const changes = events.map((event) => [commits.findIndex(({ id }) => id === event.commit), CHANGE_TONES[event.kind]]).filter(([at]) => at >= 0);
  const chart = commitChart({
    values: own.values, levels: own.levels, changes, format, height: 320,
    label: `${series.metric} by commit, with ${many(changes.length, "change")} marked`,
    failed: own.commits.flatMap((commit, at) => (commit in own.failures ? [at] : [])),
    names: commits.map(({ id }) => short(id)),
    describe: (at) => [`${short(commits[at].id)}  ${commits[at].time}`, own.values[at] !== null && format(own.values[at]), outcome(at)].filter(Boolean).join("\n"),
    pick: (at) => at && (location.search = address({ base: commits[at - 1].id, head: commits[at].id })),
  });
  const keys = [["result", "compute"], ["level", "ink"], ["regression", "pause"], ["improvement", "communication"], ["machine change", "unknown"], ["failure", "blame"]];
  section("chart", "Over commits", "Click a point, or press Enter on it, to compare it with the one before.", card(chart, legend(keys.map(([name, paint]) => [name, `var(--${paint})`]))));
  eventSections(index, (each) => each === series, false);
  const rows = commits.map(({ id, time }, at) => ({ commit: short(id), time, value: own.values[at], outcome: outcome(at) }));
  section("results", "Results", "", sortableTable([["Commit", "commit"], ["Time (UTC)", "time"], ["Value", "value", format], ["Outcome", "outcome"]], rows.reverse()));
}
