// Two commits side by side, over the models that both ran.

const modelKey = (series) => JSON.stringify([series.suite, series.model, ...labelsOf(series), series.arch]);
const geomean = (values) => Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);

function modelsAt(index, commit) {
  const models = new Map();
  commit.series.forEach((number, at) => {
    const series = index.series[number];
    if (!filtered(series)) return;
    if (!models.has(modelKey(series))) models.set(modelKey(series), { series, values: new Map() });
    const model = models.get(modelKey(series));
    if (number in commit.failures) model.failure ??= commit.failures[number];
    if (commit.values[at] !== null) model.values.set(series, commit.values[at]);
  });
  return models;
}

function judged(series, base, head) {
  if (Math.abs(head - base) <= series.threshold * Math.abs(base)) return "";
  if (series.margins && Math.abs(head - base) <= series.margins[+(head > base)]) return "";
  const word = { 1: "worse", "-1": "better", 0: "changed" }[Math.sign(series.worse * (head - base)) || 0];
  return series.margins ? word : `${word}, if not noise`;
}

async function compareView(index) {
  const trunk = index.trendCommits.map((at) => index.commits[at]);
  const find = (name, usual) => (query.get(name) ? index.commits.find(({ id }) => id === query.get(name)) ?? index.commits.find(({ id }) => id.startsWith(query.get(name))) : usual);
  const sides = [find("base", trunk.at(-2) ?? trunk[0]), find("head", trunk.at(-1))];
  const choices = index.commits.map(({ id, time, branches }) => [id, [short(id), ...branches, time].join("  ")]).reverse();
  main.querySelector(".filters").prepend(chooser("base", choices, sides[0]?.id), chooser("head", choices, sides[1]?.id));
  if (!sides.every(Boolean)) return headline("No results for that commit", "Choose another.");
  const [base, head] = (await Promise.all(sides.map(({ file }) => load(`commits/${file}`)))).map((each) => modelsAt(index, each));
  const common = [...head].filter(([key]) => base.has(key)).map(([key, model]) => [base.get(key), model]);
  const pairsOf = ([old, now]) => [...now.values].filter(([series]) => old.values.has(series)).map(([series, value]) => [series, old.values.get(series), value]);
  const rows = common.flatMap(pairsOf).map(([series, before, after]) => (
    { ...series, about: about(series), before, after, share: before ? (after - before) / Math.abs(before) : null, verdict: judged(series, before, after) }
  ));
  rows.sort((a, b) => !a.verdict - !b.verdict || Math.abs(b.share) - Math.abs(a.share));
  const counted = (word) => figure(rows.filter(({ verdict }) => verdict === word).length);
  const unsure = rows.filter(({ verdict }) => verdict.endsWith("noise")).length;
  headline(
    `${short(sides[1].id)} against ${short(sides[0].id)}`,
    `Of ${figure(rows.length)} series in both, ${counted("worse")} got worse and ${counted("better")} better, beyond their noise.`
      + (unsure ? ` ${figure(unsure)} more moved, but have too little history to tell.` : ""),
  );
  const passing = common.filter((pair) => pair.every(({ failure }) => failure === undefined));
  const mean = (role, side, format) => {
    const models = passing.map((pair) => pairsOf(pair).filter(([series, a, b]) => series.role === role && a > 0 && b > 0)).filter((own) => own.length);
    return models.length && format(geomean(models.map((own) => geomean(own.map((each) => each[side] * (SECONDS[each[0].unit] ?? 1))))));
  };
  const both = (title, figureOf) => (figureOf(1) ? [[title, `${figureOf(1)} → ${figureOf(2)}`]] : []);
  facts([
    ["Models in both", figure(common.length)],
    ...both("Geomean speedup", (side) => mean("speedup", side, TILES[0][2])),
    ...both("Pass rate", (side) => common.length && percent(common.filter((pair) => pair[side - 1].failure === undefined).length / common.length)),
    ...both("Execution time", (side) => mean("execution", side, TILES[1][2])),
    ...both("Compile time", (side) => mean("compile", side, TILES[2][2])),
  ]);
  const listed = (id, title, heading, items) => items.length && section(id, title, "", sortableTable(
    [["Model", "model"], ["Suite", "suite"], ["Setting", "about"], [heading, "state"], ["Message", "text"]],
    items.map(([{ series }, state, text = ""]) => ({ ...series, about: labelsOf(series).join(", "), state, text })),
  ));
  listed("failures", "Failures", "State", [...head].flatMap(([key, now]) => {
    const [was, is] = [base.get(key)?.failure, now.failure].map((text) => text !== undefined);
    return was || is ? [[now, !is ? "fixed" : was ? "already failing" : "new", now.failure]] : [];
  }));
  const value = (number, row) => amount(number, row.unit);
  section("changes", "Series", "", rows.length ? sortableTable([
    ["Model", "model", null, seriesLink], ["Metric", "metric"], ["Setting", "about"], ["Base", "before", value],
    ["Head", "after", value], ["Change", "share", signed], ["Verdict", "verdict"],
  ], rows) : card("The two have no series in common."));
  const only = (own, other, side) => [...own].filter(([key]) => !other.has(key)).map(([, model]) => [model, side]);
  listed("unmatched", "On one side only", "Side", [...only(base, head, "base"), ...only(head, base, "head")]);
}
