// Numbers, names and links as every view writes them, and the chart of values by commit.

const FILTERS = ["suite", "model", "dtype", "device"];
const SECONDS = { ns: 1e-9, us: 1e-6, ms: 1e-3, s: 1, min: 60 };

const asked = (name) => new URLSearchParams(location.search).get(name) ?? "";
const short = (commit) => (/^[0-9a-f]{20,}$/.test(commit) ? commit.slice(0, 8) : commit);
const signed = (share) => `${share < 0 ? "−" : "+"}${percent(Math.abs(share))}`;
const labelsOf = (series) => [series.backend, series.mode, series.dtype, series.device].filter(Boolean);
const about = (series) => [...labelsOf(series), series.params].filter(Boolean).join(", ");

// The test of whether a series, or a group of them, passes the filters other than `apartFrom`.
function filterTest(apartFrom) {
  const wanted = FILTERS.filter((name) => name !== apartFrom && asked(name)).map((name) => [name, asked(name)]);
  return (item) => wanted.every(([name, value]) => !(name in item) || item[name] === value);
}

// The columns that tell a table's series apart. The suite and the hardware are left out if the store has only one.
function namingColumns(index) {
  const varies = (key) => index.series.some((series) => series[key] !== index.series[0][key]);
  return [["Setting", "about"], ...[["Suite", "suite"], ["Hardware", "arch"]].filter(([, key]) => varies(key))];
}

function amount(number, givenUnit) {
  let [value, unit] = [number, givenUnit];
  if (Object.hasOwn(SECONDS, unit) && value) {
    const seconds = value * SECONDS[unit];
    unit = ["s", "ms", "us"].find((name) => Math.abs(seconds) >= SECONDS[name]) ?? "ns";
    value = seconds / SECONDS[unit];
  }
  const digits = Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : `${+value.toPrecision(4)}`;
  return unit === "x" ? `${digits}×` : `${digits} ${unit === "us" ? "µs" : unit}`.trim();
}

// The filters go along to every view.
function address(values) {
  const kept = Object.fromEntries(FILTERS.map((name) => [name, asked(name)]));
  return `?${new URLSearchParams(Object.entries({ ...kept, ...values }).filter(([, value]) => value))}`;
}

const link = (values, text) => el("a", { href: address(values) }, text);
const seriesLink = (series) => link({ series: series.id }, series.model);

function headline(title, lead) {
  main.querySelector("h1").textContent = title;
  main.querySelector(".lead").replaceChildren(...prose(lead));
  document.title = `rankwise: ${title}`;
}

// `changes` are [place, colour], `levels` are [first place, value], and `failed` are places. With no `names` it has no axes.
function commitChart({ values, height, label, format, describe, names, levels = [], changes = [], failed = [], pick }) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min, Math.max].map((end) => known.reduce((a, b) => end(a, b), known[0] ?? 0));
  const pad = (most - least) * 0.08 || Math.abs(most) * 0.05 || 1;
  const floor = least - pad / 2;
  const isFailed = new Set(failed);
  const { node, toPoint, toValue } = plot(height, label, () => ({
    data: [
      [...values.keys()],
      values,
      values.map((_, place) => levels.findLast(([first]) => first <= place)?.[1] ?? null),
      values.map((_, place) => (isFailed.has(place) ? floor : null)),
    ],
    series: [
      {},
      { stroke: colour("compute"), width: names ? 0.6 : 1.5, spanGaps: true, points: { show: Boolean(names) || known.length === 1, size: 5, fill: colour("compute") } },
      stairs("ink", { width: 1.5 }),
      marks("blame", MARKS.at(-1)[2], () => 4),
    ],
    scales: { x: { time: false, range: [-0.5, values.length - 0.5] }, y: { range: [least - pad, most + pad] } },
    axes: [
      axis((place) => names?.[place] ?? "", { show: Boolean(names), size: 26, space: 110, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 5e3, 1e4, 1e5], grid: { show: false } }),
      axis(format, { show: Boolean(names) && known.length > 0, size: 84 }),
    ],
    padding: [4, names ? 24 : 4, names ? 0 : 4, 4],
    hooks: { draw: [(drawn) => changes.forEach(([place, name]) => stripe(drawn, place - 0.5, place - 0.5, colour(name)))] },
  }));
  inspect(node, {
    columns: values.length,
    start: [0, values.length - 1],
    cellAt: (x) => [0, Math.max(0, Math.min(values.length - 1, Math.round(toValue(x))))],
    pointOf: (_, place) => toPoint(place, values[place] ?? floor),
    describe: (_, place) => describe(place),
    pick: pick && ((_, place) => pick(place)),
  });
  return node;
}
