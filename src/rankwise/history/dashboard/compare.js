// Two commits side by side, over the models that both ran. Every verdict comes from the code of `history compare`.

const SHORTEST_PREFIX = 4; // of a commit's id, as in git
const FAILURE_STATES = { new: "new", flaky: "flaky", existing: "already failing", fixed: "fixed" };
const modelKey = (series) => JSON.stringify([series.suite, series.model, ...labelsOf(series), series.arch]);
const geomean = (values) => Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);

// The base and the head. Either is undefined if the address names no one commit.
function commitsAsked(index) {
  const trunk = index.trendCommits.map((at) => index.commits[at]);
  function find(text, usual) {
    if (!text) return usual;
    const starting = index.commits.filter(({ id }) => text.length >= SHORTEST_PREFIX && id.startsWith(text));
    return index.commits[index.places.get(text)] ?? (starting.length === 1 ? starting[0] : undefined);
  }
  return [find(asked("base"), trunk.at(-2) ?? trunk[0]), find(asked("head"), trunk.at(-1))];
}

function setCommitMenus(index) {
  const choices = index.commits.map(({ id, time, branches }) => [id, [short(id), ...branches, time].join("  ")]).reverse();
  commitsAsked(index).forEach((commit, side) => {
    const name = ["base", "head"][side];
    setMenu(name, commit ? choices : [[asked(name), `${asked(name)} (unknown)`], ...choices], commit?.id ?? asked(name));
  });
}

// Null for a pair that a static site has not judged.
async function loadVerdict(index, base, head) {
  if (!index.judged) return (await load(`verdicts/${base.file}-${head.file}`))[head.file];
  return index.judged.includes(base.file) ? ((await load(`verdicts/${base.file}`))[head.file] ?? null) : null;
}

// `commitOf` gives the commit that counts for a suite.
async function modelsAt(index, commitOf) {
  const [models, wanted] = [new Map(), filterTest()];
  for (const commit of new Set(index.series.map(({ suite }) => commitOf(suite)))) {
    const results = await load(`commits/${commit.file}`);
    results.series.forEach((number, at) => {
      const series = index.series[number];
      if (!wanted(series) || commitOf(series.suite) !== commit) return;
      if (!models.has(modelKey(series))) models.set(modelKey(series), { series, values: new Map() });
      const model = models.get(modelKey(series));
      if (number in results.failures) model.failure ??= results.failures[number];
      if (results.values[at] !== null) model.values.set(series, results.values[at]);
    });
  }
  return models;
}

// For a model at the base and at the head: each of its series that has a value in both, with the two values.
function pairsOf([old, now]) {
  return [...now.values].filter(([series]) => old.values.has(series)).map(([series, value]) => [series, old.values.get(series), value]);
}

function seriesRows(common, verdict) {
  const differences = new Map(verdict?.differences.map(([id, ...rest]) => [id, rest]));
  const rows = common.flatMap(pairsOf).map(([series, before, after]) => {
    const [word = "", confidence, note = ""] = differences.get(series.id) ?? [];
    const share = before ? (after - before) / Math.abs(before) : null;
    return { ...series, about: about(series), before, after, share, note, verdict: confidence === "low" ? `${word}, if not noise` : word };
  });
  return rows.sort((a, b) => !a.verdict - !b.verdict || Math.abs(b.share) - Math.abs(a.share));
}

// With no verdict, only whether each model fails can be said.
function failureRows(index, head, verdict) {
  const byId = new Map(index.series.map((series) => [series.id, series]));
  const found = verdict
    ? verdict.failures.map(([id, kind, text]) => [byId.get(id), FAILURE_STATES[kind], text])
    : [...head.values()].filter(({ failure }) => failure !== undefined).map(({ series, failure }) => [series, "fails", failure]);
  const wanted = filterTest();
  return found.filter(([series]) => wanted(series)).sort((a, b) => (b[1] === "new") - (a[1] === "new"));
}

function comparisonLead(rows, failures) {
  const counted = (word) => rows.filter(({ verdict }) => verdict === word).length;
  const unsure = rows.filter(({ verdict }) => verdict.endsWith("noise")).length;
  const newFailures = failures.filter(([, state]) => state === "new").length;
  return [
    newFailures && `${many(newFailures, "new failure")}.`,
    `Of ${figure(rows.length)} series in both, ${figure(counted("worse"))} got worse and ${figure(counted("better"))} better, beyond their noise.`,
    unsure && `${figure(unsure)} more moved, with too little history to tell that from noise.`,
    counted("moved with the machine") && `${figure(counted("moved with the machine"))} moved on a changed machine.`,
  ].filter(Boolean).join(" ");
}

function comparisonFacts(common) {
  const passing = common.filter((pair) => pair.every(({ failure }) => failure === undefined));
  function mean(role, side, format) {
    const ofRole = ([series, before, after]) => series.role === role && before > 0 && after > 0;
    const models = passing.map((pair) => pairsOf(pair).filter(ofRole)).filter((pairs) => pairs.length);
    return models.length && format(geomean(models.map((pairs) => geomean(pairs.map((pair) => pair[side] * (SECONDS[pair[0].unit] ?? 1))))));
  }
  const both = (title, figureOf) => figureOf(1) && [title, `${figureOf(1)} → ${figureOf(2)}`];
  facts([
    ["Models in both", figure(common.length)],
    both("Geomean speedup", (side) => mean("speedup", side, TILES[0][2])),
    both("Pass rate", (side) => common.length && percent(common.filter((pair) => pair[side - 1].failure === undefined).length / common.length)),
    both("Execution time", (side) => mean("execution", side, TILES[1][2])),
    both("Compile time", (side) => mean("compile", side, TILES[2][2])),
  ]);
}

async function compareView(index) {
  const [baseCommit, headCommit] = commitsAsked(index);
  if (!baseCommit || !headCommit) {
    return headline("No results for that commit", `No one commit is ${asked(baseCommit ? "head" : "base")}. Choose another.`);
  }
  if (baseCommit === headCommit) return headline(`Both sides are ${short(headCommit.id)}`, "Choose another base or head.");
  const verdict = await loadVerdict(index, baseCommit, headCommit);
  const bases = new Map(verdict?.bases.map(([suite, id]) => [suite, index.commits[index.places.get(id)]]));
  const base = await modelsAt(index, (suite) => bases.get(suite) ?? baseCommit);
  const head = await modelsAt(index, () => headCommit);
  const common = [...head].filter(([key]) => base.has(key)).map(([key, model]) => [base.get(key), model]);
  const [rows, failures] = [seriesRows(common, verdict), failureRows(index, head, verdict)];
  const command = `rankwise history compare ${short(baseCommit.id)} ${short(headCommit.id)}`;
  const elsewhere = [...bases].filter(([, commit]) => commit !== baseCommit).map(([suite, commit]) => {
    return ` The suite ${suite} did not run at the base, so its base is ${short(commit.id)}.`;
  });
  headline(
    `${short(headCommit.id)} against ${short(baseCommit.id)}`,
    verdict ? comparisonLead(rows, failures) + elsewhere.join("") : `This site has the values of this pair, but has not judged them. \`${command}\` does.`,
  );
  comparisonFacts(common);
  const listed = (id, title, heading, items) => tableSection(id, title, "",
    [["Model", "model"], ...namingColumns(index), [heading, "state"], ["Message", "text"]],
    items.map(([series, state, text = ""]) => ({ ...series, about: labelsOf(series).join(", "), state, text })),
  );
  listed("failures", "Failures", "State", failures);
  const value = (number, row) => amount(number, row.unit);
  section("changes", "Series", "", rows.length ? sortableTable([
    ["Model", "model", null, seriesLink], ["Metric", "metric"], ...namingColumns(index), ["Base", "before", value],
    ["Head", "after", value], ["Change", "share", signed], ["Verdict", "verdict"], ["Note", "note"],
  ], rows) : card("The two have no series in common."));
  const only = (models, others, side) => [...models].filter(([key]) => !others.has(key)).map(([, model]) => [model.series, side]);
  listed("unmatched", "On one side only", "Side", [...only(base, head, "base"), ...only(head, base, "head")]);
}
