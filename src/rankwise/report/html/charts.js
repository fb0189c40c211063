// Line and scatter charts. uPlot draws them, and `inspect` lets the pointer and the keyboard read their values.

const MARKS = [
  ["compute", "●", "M-1 0a1 1 0 1 0 2 0a1 1 0 1 0 -2 0"],
  ["wait", "■", "M-.9 -.9h1.8v1.8h-1.8z"],
  ["communication", "▲", "M0 -1.2L1.1 .9H-1.1z"],
  ["unknown", "◆", "M0 -1.25L1.25 0L0 1.25L-1.25 0z"],
  ["pause", "▼", "M0 1.2L1.1 -.9H-1.1z"],
  ["host", "✚", "M-1.1 -.4h.7v-.7h.8v.7h.7v.8h-.7v.7h-.8v-.7h-.7z"],
];

function axis(format, more = {}) {
  const font = "11px system-ui, sans-serif";
  const values = (_, splits) => splits.map((value) => (value === null ? "" : format(value)));
  const grid = { stroke: colour("line"), width: 1 };
  return { stroke: colour("soft"), font, labelFont: font, labelSize: 16, grid, ticks: { show: false }, values, ...more };
}

// `describeChart` gives uPlot's options, with `data`. It is asked again whenever the size or the theme changes.
function plot(height, label, describeChart) {
  const node = el("div", { className: "plot", style: `height: ${height}px`, role: "img", ariaLabel: label });
  let chart;
  onRepaint(node, () => {
    chart?.destroy();
    const { data: columns, ...options } = describeChart();
    chart = new uPlot({ width: node.clientWidth, height, legend: { show: false }, cursor: { show: false }, ...options }, columns, node);
  });
  const offset = (side) => chart.bbox[side] / uPlot.pxRatio;
  return {
    node,
    toPoint: (x, y) => [offset("left") + chart.valToPos(x, "x"), offset("top") + chart.valToPos(y, "y")],
    toValue: (across) => chart.posToVal(across - offset("left"), "x"),
  };
}

// For a hook of uPlot's: a stripe over the whole height, which is a line if its ends are the same.
function stripe(chart, from, to, paint, alpha = 1) {
  const [left, right] = [from, to].map((value) => chart.valToPos(value, "x", true));
  chart.ctx.save();
  Object.assign(chart.ctx, { fillStyle: paint, globalAlpha: alpha });
  chart.ctx.fillRect(left, chart.bbox.top, Math.max(right - left, 2 * uPlot.pxRatio), chart.bbox.height);
  chart.ctx.restore();
}

const stairs = (name, more = {}) => ({ stroke: colour(name), paths: uPlot.paths.stepped({ align: 1 }), points: { show: false }, ...more });

// A series of marks alone. Each has the shape `outline` and the radius that `sizeAt` gives for its index.
function marks(name, outline, sizeAt) {
  function paths(chart, series) {
    const fill = new Path2D();
    chart.data[series].forEach((value, at) => {
      if (value === null) return;
      const size = sizeAt(at) * uPlot.pxRatio;
      const [x, y] = [chart.valToPos(chart.data[0][at], "x", true), chart.valToPos(value, "y", true)];
      fill.addPath(new Path2D(outline), new DOMMatrix([size, 0, 0, size, x, y]));
    });
    return { fill };
  }
  return { paths: () => null, alpha: 0.85, points: { show: true, fill: colour(name), paths } };
}

// The top four decades, on two logarithmic axes. Series differ in shape as well as in colour.
// A point has x, y, series, size and text. A roof has a slope, a ceiling and a name.
function scatter(title, allPoints, [xName, xFormat], [yName, yFormat], roofs = []) {
  const highest = Math.max(...allPoints.map((point) => point.y));
  const points = allPoints.filter((point) => point.y > highest / 1e4).sort((a, b) => a.x - b.x);
  const names = [...new Set(allPoints.map((point) => point.series))].filter((name) => points.some((point) => point.series === name));
  const markOf = (name) => MARKS[Math.min(names.indexOf(name), MARKS.length - 1)];
  function decades(values) {
    const powers = values.map(Math.log10);
    const [first, last] = [Math.floor(Math.min(...powers) - 0.1), Math.ceil(Math.max(...powers) + 0.1)];
    return Array.from({ length: last - first + 1 }, (_, at) => 10 ** (first + at));
  }
  const knees = roofs.map((roof) => ({ x: roof.ceiling / roof.slope }));
  const across = decades([...points, ...knees].map((point) => point.x));
  const up = decades([...points.map((point) => point.y), ...roofs.map((roof) => roof.ceiling)]);
  const rows = [...points, ...knees, { x: across[0] }, { x: across.at(-1) }].sort((a, b) => a.x - b.x);
  const logAxis = (splits, format, label, size) => axis(format, { label, size, splits: () => splits, filter: (_, all) => all });

  const { node, toPoint } = plot(320, title, () => ({
    data: [
      rows.map((row) => row.x),
      ...names.map((name) => rows.map((row) => (row.series === name ? row.y : null))),
      ...roofs.map((roof) => rows.map((row) => Math.min(row.x * roof.slope, roof.ceiling))),
    ],
    series: [
      {},
      ...names.map((name) => marks(markOf(name)[0], markOf(name)[2], (at) => rows[at].size)),
      ...roofs.map((_, at) => ({ stroke: colour("ink"), width: 1.5, dash: at ? [5, 4] : undefined, points: { show: false } })),
    ],
    scales: { x: { time: false, distr: 3, range: [across[0], across.at(-1)] }, y: { distr: 3, range: [up[0], up.at(-1)] } },
    axes: [logAxis(across, xFormat, xName, 26), logAxis(up, yFormat, yName, 50)],
    padding: [8, 24, 0, 0],
  }));
  const pointOf = (at) => toPoint(points[at].x, points[at].y);
  inspect(node, {
    columns: points.length,
    cellAt: (x, y) => [0, points.findLastIndex((point, at) => Math.hypot(pointOf(at)[0] - x, pointOf(at)[1] - y) < point.size + 3)],
    pointOf: (_, at) => pointOf(at),
    describe: (_, at) => points[at].text,
  });
  const key = [
    ...names.map((name) => el("span", {}, el("b", { style: `color: var(--${markOf(name)[0]})` }, markOf(name)[1]), ` ${words(name)}`)),
    ...roofs.map((roof, at) => el("span", {}, `${at ? "╌" : "━"} ${roof.name}`)),
  ];
  return card(el("h3", {}, title), node, el("div", { className: "legend" }, key));
}
