// The first view: four figures, what is open, and every series.

const TILES = [
  ["Geomean speedup", (mean) => Math.exp(mean), (value) => amount(+value.toFixed(3), "x")],
  ["Execution time", (mean) => Math.exp(mean), (value) => amount(value, "s")],
  ["Compile time", (mean) => Math.exp(mean), (value) => amount(value, "s")],
  ["Pass rate", (mean) => mean, percent],
];
const EVENT_LISTS = [
  ["regressions", "Open regressions", "Each stays open until it is fixed or accepted."],
  ["suspects", "Suspects", "Worse, but more results are needed to rule out noise."],
  ["stopped", "Stopped reporting", ""],
  ["machine_changes", "Machine changes", "The level moved with the hardware or the driver."],
  ["improvements", "Improvements", ""],
  ["other_changes", "Other changes", "It is not known which way is better for these."],
  ["fixed", "Fixed", ""],
  ["accepted", "Accepted", ""],
];

function tile([title, finish, format], column, groups, commits) {
  const summed = (at, place) => groups.reduce((sum, { sums }) => sum + sums[at][place], 0);
  const totals = commits.map((_, at) => [summed(at, 2 * column), summed(at, 2 * column + 1)]);
  const values = totals.map(([sum, count]) => (count ? finish(sum / count) : null));
  // A model that fails or joins would move a geomean, so earlier figures follow from the same models' changes.
  for (let at = values.length - 1; column < 3 && at > 0 && values[at] !== null && totals[at - 1][1]; at--) {
    values[at - 1] = values[at] / Math.exp(summed(at, 8 + column) / totals[at][1]);
  }
  const text = (at) => (values[at] === null ? "–" : format(values[at]));
  const [passing, models] = totals.at(-1);
  const describe = (at) => `${short(commits[at].id)}\n${text(at)}`;
  const note = !models ? "no such metric" : column === 3 ? `${figure(passing)} of ${many(models, "model")}` : `geomean of ${many(models, "passing model")}`;
  const chart = models > 0 && commitChart({ values, height: 48, label: `${title} by commit`, format, describe });
  return el("div", { className: "card tile" }, el("h3", {}, title), el("b", {}, text(values.length - 1)), el("small", {}, note), chart || null);
}

function eventSections(index, wanted, named) {
  for (const [list, title, note] of EVENT_LISTS) {
    const rows = index.events[list].filter((event) => wanted(index.series[event.series])).map((event) => {
      const series = index.series[event.series];
      const [note, instead] = event.kind === "failure" ? [`fails: ${event.note}`, { change_share: "fails" }] : [event.note];
      return { ...series, ...event, series, about: about(series), note, instead, place: index.places.get(event.commit) };
    });
    if (!rows.length && !(named && list === "regressions")) continue;
    const value = (number, row) => amount(number, row.unit);
    const range = (_, row) => (row.last_commit_before
      ? link({ base: row.last_commit_before, head: row.commit }, `${short(row.last_commit_before)}..${short(row.commit)}`)
      : `last at ${short(row.commit)}`);
    section(list, title, note, rows.length ? sortableTable([
      ...(named ? [["Model", "model", null, (row) => seriesLink(row.series)], ["Metric", "metric"], ...namingColumns(index)] : []),
      ["Change", "change_share", signed], ["Before", "before", value], ["After", "after", value],
      ["Commits", "place", range], ["Confidence", "confidence"], ["Note", "note"], ["Id", "id"],
    ], rows) : card("None."));
  }
}

// What stands for a series' latest result where that is no current number.
function latestWords(series) {
  if (series.failing_for) return `failing for ${many(series.failing_for, "commit")}`;
  if (series.latest === null) return "passed";
  return series.stopped ? `${amount(series.latest, series.unit)}, stopped` : undefined;
}

async function overview(index) {
  const filtered = filterTest();
  const chosen = index.series.filter(filtered);
  const open = index.events.regressions.filter((event) => filtered(index.series[event.series])).length;
  const scope = `${figure(chosen.length)} series${index.branch ? ` on ${index.branch}` : ""}`;
  const latest = index.commits[index.trendCommits.at(-1)];
  const judged = open || chosen.some((series) => series.points >= 6);
  headline(
    !chosen.length ? "No series matches" : open ? many(open, "open regression") : judged ? "No open regression" : "Too little history to tell",
    `${scope}, up to ${short(latest.id)} of ${latest.time} UTC.`,
  );
  const file = new Map(index.modelFiles).get(asked("model"));
  const groups = (asked("model") ? (file ? await load(`models/${file}`) : []) : index.trends).filter(filtered);
  const commits = index.trendCommits.map((at) => index.commits[at]);
  main.append(el("div", { className: "tiles" }, [0, 3, 1, 2].map((at) => tile(TILES[at], at, groups, commits))));
  eventSections(index, filtered, true);
  // A failure sorts before every number.
  const rows = chosen.filter((series) => series.points).map((series) => {
    return { ...series, about: about(series), words: latestWords(series), latest: series.failing_for ? Infinity : (series.latest ?? -Infinity) };
  });
  tableSection("series", "All series", "", [
    ["Model", "model", null, seriesLink], ["Metric", "metric"], ["Suite", "suite"], ["Setting", "about"], ["Hardware", "arch"],
    ["Latest", "latest", (value, row) => row.words ?? amount(value, row.unit)], ["Commits", "points", figure],
  ], rows);
}
