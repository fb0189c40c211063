// Numbers and links as every view writes them, and the line chart.

const query = new URLSearchParams(location.search);
const FILTERS = ["suite", "model", "dtype", "device"];
const SECONDS = { ns: 1e-9, us: 1e-6, ms: 1e-3, s: 1, min: 60 };
const main = document.getElementById("main");

const short = (commit) => (/^[0-9a-f]{20,}$/.test(commit) ? commit.slice(0, 8) : commit);
const signed = (share) => `${share < 0 ? "−" : "+"}${percent(Math.abs(share))}`;
const many = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
const filtered = (item) => FILTERS.every((name) => !query.get(name) || !(name in item) || item[name] === query.get(name));
const labelsOf = (series) => [series.backend, series.mode, series.dtype, series.device].filter(Boolean);
const about = (series) => [...labelsOf(series), series.params].filter(Boolean).join(", ");

function amount(value, unit) {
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
  const kept = FILTERS.filter((name) => query.get(name)).map((name) => [name, query.get(name)]);
  const pairs = Object.entries({ ...Object.fromEntries(kept), ...values }).filter(([, value]) => value);
  return `?${new URLSearchParams(pairs)}`;
}

const link = (values, text) => el("a", { href: address(values) }, text);
const seriesLink = (series) => link({ series: series.id }, series.model);

function headline(title, lead) {
  main.querySelector("h1").textContent = title;
  main.querySelector(".lead").textContent = lead;
  document.title = `rankwise: ${title}`;
}

function chooser(name, choices, chosen = query.get(name) ?? "") {
  const options = choices.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  const select = el("select", { name }, options);
  select.addEventListener("change", () => (location.search = address({ ...Object.fromEntries(query), [name]: select.value })));
  return el("label", {}, name, select);
}

// `marks` are vertical lines as [place, colour], `levels` steps as [first place, value], and `failed` places.
function lineChart({ values, height, label, format, describe, ends, levels = [], marks = [], failed = [], pick }) {
  const known = values.filter((value) => value !== null);
  const [least, most] = [Math.min, Math.max].map((end) => known.reduce((a, b) => end(a, b), known[0] ?? 0));
  const pad = (most - least) * 0.08 || Math.abs(most) * 0.05 || 1;
  const [left, bottom] = ends ? [84, height - 26] : [4, height - 4];
  const y = (value) => bottom - ((value - least + pad) / (most - least + 2 * pad)) * (bottom - 6);
  let x;
  const [canvas] = surface(height, label, (pen, width) => {
    x = (place) => left + ((place + 0.5) / values.length) * (width - left - 4);
    const stroke = (name, thickness, points) => {
      Object.assign(pen, { strokeStyle: name, lineWidth: thickness });
      pen.beginPath();
      points.forEach(([across, down]) => pen.lineTo(across, down));
      pen.stroke();
    };
    const [soft, line, blue, ink] = ["soft", "line", "compute", "ink"].map(colour);
    if (ends) {
      Object.assign(pen, { fillStyle: soft, textAlign: "right" });
      for (const value of new Set(known.length ? [0, 1, 2, 3].map((step) => least + ((most - least) * step) / 3) : [])) {
        stroke(line, 1, [[left, y(value)], [width, y(value)]]);
        pen.fillText(format(value), left - 8, y(value));
      }
      pen.fillText(ends[1], width, height - 8);
      pen.textAlign = "left";
      pen.fillText(ends[0], left, height - 8);
    }
    marks.forEach(([place, name]) => stroke(colour(name), 2, [[x(place - 0.5), 0], [x(place - 0.5), bottom]]));
    const points = values.flatMap((value, place) => (value === null ? [] : [[x(place), y(value)]]));
    stroke(blue, ends ? 0.6 : 1.5, points);
    pen.fillStyle = blue;
    for (const [across, down] of ends ? points : points.slice(-1)) pen.fill(new Path2D(`M${across - 2.5} ${down}a2.5 2.5 0 1 0 0-.01`));
    levels.forEach(([first, value], at) => {
      stroke(ink, 1.5, [[x(first - 0.5), y(value)], [x((levels[at + 1]?.[0] ?? values.length) - 0.5), y(value)]]);
    });
    Object.assign(pen, { fillStyle: colour("blame"), textAlign: "center" });
    failed.forEach((place) => pen.fillText("✕", x(place), bottom));
  });
  const nearest = (across) => Math.max(0, Math.min(values.length - 1, Math.round((across - x(0)) / (x(1) - x(0)))));
  tooltip(canvas, (across) => describe(nearest(across)));
  if (pick) canvas.addEventListener("click", (event) => pick(nearest(event.offsetX)));
  return canvas;
}
