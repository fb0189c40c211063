// The page of a job's memory: over time, at the peak, and across the ranks.

const TONES = {
  parameters: "compute", gradients: "memory", optimizer_state: "unknown", activations: "wait",
  communication: "communication", temporaries: "pause", other: "soft", unattributed: "host",
};
// What lasts lies at the bottom, so that its level can be read.
const STACKING = ["unattributed", "parameters", "optimizer_state", "communication", "other", "gradients", "activations", "temporaries"];
const FLAME_ROW = 20;
const LABEL_WIDTH = 62;

const categoryKey = (names, ...more) => legend([...names.map((name) => [data.categories[name], `var(--${TONES[name]})`]), ...more]);
const rowOf = (rank) => data.ranks.find((row) => row.rank === rank);
const sizeLines = (sizes) => Object.entries(sizes).filter(([, size]) => size).sort((a, b) => b[1] - a[1]).map(([name, size]) => `${data.categories[name]}: ${bytes(size)}`);

function memoryFinding(finding, index) {
  const isLeak = finding.bytes_per_step !== null;
  const meaning = { out_of_memory: "asked for", leak: "per step", fragmentation: "unused", uneven_memory: "more" }[finding.kind];
  const amount = el("span", { className: "gain" }, el("b", {}, bytes(isLeak ? finding.bytes_per_step : finding.size_bytes)), el("small", {}, meaning));
  const tags = el("span", { className: "tags" }, [words(finding.kind), finding.who, `${finding.confidence} confidence`].join(" · "));
  const detail = el("div", { className: "detail" },
    finding.evidence.length && [el("h3", {}, "Evidence"), el("ul", {}, finding.evidence.map((text) => el("li", {}, prose(text))))],
    finding.line && [el("h3", {}, "Line"), el("p", {}, el("code", {}, finding.line))],
    el("h3", {}, "What to do"), el("p", {}, prose(finding.advice)),
  );
  return el("details", { className: "card finding blames", open: !index }, el("summary", {}, amount, el("span", {}, prose(finding.summary), tags)), detail);
}

function overTime(detail) {
  const names = STACKING.filter((name) => name in detail.by_category);
  const tops = [];
  for (const name of names) tops.push(detail.by_category[name].map((size, at) => size + (tops.at(-1)?.[at] ?? 0)));
  const totals = tops.at(-1);
  const highest = Math.max(...totals, ...(detail.reserved ?? []));
  const { node, toPoint, toValue } = plot(300, "Memory over time", () => ({
    data: [detail.time_us, ...tops.toReversed(), ...(detail.reserved ? [detail.reserved] : [])],
    series: [
      {},
      ...names.toReversed().map((name) => stairs(TONES[name], { fill: colour(TONES[name]), width: 0 })),
      ...(detail.reserved ? [stairs("ink", { width: 1.5 })] : []),
    ],
    scales: { x: { time: false }, y: { range: [0, 1.05 * highest] } },
    axes: [axis(duration, { size: 26, space: 80 }), axis(bytes, { size: 62 })],
    padding: [8, 24, 0, 0],
    hooks: { draw: [(chart) => detail.step_starts_us.length < 100 && detail.step_starts_us.forEach((time) => stripe(chart, time, time, colour("ink"), 0.25))] },
  }));
  inspect(node, {
    columns: totals.length,
    start: [0, totals.lastIndexOf(Math.max(...totals))],
    cellAt: (x) => [0, detail.time_us.findLastIndex((time) => time <= toValue(x))],
    pointOf: (_, at) => toPoint(detail.time_us[at], totals[at]),
    describe: (_, at) => [`${bytes(totals[at])} at ${duration(detail.time_us[at])}`, ...sizeLines(Object.fromEntries(names.map((name) => [name, detail.by_category[name][at]])))].join("\n"),
  });
  return card(el("h3", {}, "Over time"), node, categoryKey(names, ...(detail.reserved ? [["reserved (the line)", "var(--ink)"]] : [])));
}

function flameTree(stacks) {
  const root = { name: "The peak", size: 0, children: new Map(), depth: 0 };
  for (const [path, size] of stacks) {
    let node = root;
    root.size += size;
    for (const name of path) {
      const shown = node === root ? data.categories[name] : name;
      if (!node.children.has(name)) node.children.set(name, { name: shown, size: 0, children: new Map(), parent: node, depth: node.depth + 1, tone: TONES[path[0]] });
      node = node.children.get(name);
      node.size += size;
    }
  }
  return root;
}

// By depth, the boxes that are shown when `focus` fills the width. `from` and `to` are shares of the width.
function flameRows(focus) {
  const rows = [];
  for (let node = focus.parent; node; node = node.parent) rows[node.depth] = [{ node, from: 0, to: 1 }];
  function place(node, from) {
    (rows[node.depth] ??= []).push({ node, from, to: from + node.size / focus.size });
    for (const child of [...node.children.values()].sort((a, b) => b.size - a.size)) {
      if (child.size >= focus.size / 500) place(child, from);
      from += child.size / focus.size;
    }
  }
  place(focus, 0);
  return rows;
}

function flameGraph(detail) {
  const root = flameTree(detail.flame);
  const depth = 1 + Math.max(...detail.flame.map(([path]) => path.length));
  let rows = flameRows(root);
  const [canvas, repaint] = surface(depth * FLAME_ROW, "What is live at the peak", (pen, width) => {
    const paints = Object.fromEntries(["line", "ink", ...Object.values(TONES)].map((tone) => [tone, colour(tone)]));
    for (const { node, from, to } of rows.flat()) {
      const box = [from * width, node.depth * FLAME_ROW, Math.max((to - from) * width - 1, 0.5), FLAME_ROW - 1];
      pen.save();
      Object.assign(pen, { fillStyle: paints[node.tone ?? "line"], globalAlpha: node.tone ? 0.45 : 1 });
      pen.fillRect(...box);
      pen.beginPath();
      pen.rect(...box);
      pen.clip();
      Object.assign(pen, { fillStyle: paints.ink, globalAlpha: 1 });
      if (box[2] > 24) pen.fillText(`${node.name} (${bytes(node.size)})`, box[0] + 4, box[1] + FLAME_ROW / 2);
      pen.restore();
    }
  });
  const boxAt = (row, column) => rows[Math.min(row, rows.length - 1)].at(Math.min(column, rows[Math.min(row, rows.length - 1)].length - 1));
  inspect(canvas, {
    rows: depth,
    columns: Math.max(...rows.map((row) => row.length)),
    cellAt: (x, y) => [Math.floor(y / FLAME_ROW), rows[Math.floor(y / FLAME_ROW)]?.findIndex((box) => box.from <= x / canvas.clientWidth && x / canvas.clientWidth < box.to) ?? -1],
    pointOf: (row, column) => [((boxAt(row, column).from + boxAt(row, column).to) / 2) * canvas.clientWidth, (boxAt(row, column).node.depth + 0.5) * FLAME_ROW],
    describe: (row, column) => `${boxAt(row, column).node.name}\n${bytes(boxAt(row, column).node.size)}, ${percent(boxAt(row, column).node.size / root.size)} of the peak`,
    pick(row, column) {
      rows = flameRows(boxAt(row, column).node);
      repaint();
    },
  });
  const note = el("div", { className: "legend" }, "Click a box or press Enter on it to widen it, and the top one to go back.");
  return card(el("h3", {}, `The peak of ${bytes(root.size)}${detail.when}`), canvas, note);
}

function shareTable(heading, shares, peak) {
  const rows = shares.map((share) => ({ ...share, share: share.size_bytes / peak, mostly: data.categories[share.category] }));
  return rows.length && sortableTable([[heading, "name"], ["Size", "size_bytes", bytes], ["Share", "share", percent], ["Mostly", "mostly"]], rows);
}

function rankSection() {
  const body = el("div");
  function show(rank) {
    const detail = data.details.find((each) => each.rank === rank);
    const peak = rowOf(rank).peak_bytes;
    const parts = [
      detail.time_us.length > 1 && peak && overTime(detail),
      detail.flame.length && peak && flameGraph(detail),
      shareTable("Module", detail.by_module, peak),
      shareTable("Line", detail.by_line, peak),
    ];
    body.replaceChildren(...parts.filter(Boolean));
    repaintAll();
  }
  const ranks = data.details.map((detail) => detail.rank);
  const picker = el("select", { id: "rank" }, ranks.toSorted((a, b) => a - b).map((rank) => el("option", { value: rank, selected: rank === ranks[0] }, `Rank ${rank}`)));
  picker.addEventListener("change", () => show(Number(picker.value)));
  const note = ranks.length < data.ranks.length ? `To keep the page small, it has the details of ${many(ranks.length, "rank")}: those of the findings, and the fullest.` : "";
  section("holders", "What holds it", note, ranks.length > 1 && el("label", { className: "tools" }, "Show", picker), body);
  show(ranks[0]);
}

function ranksSideBySide() {
  const rowHeight = Math.min(26, 480 / data.ranks.length);
  const most = data.ranks.reduce((highest, row) => Math.max(highest, row.peak_bytes), 1);
  const names = STACKING.filter((name) => data.ranks.some((row) => row.by_category[name]));
  const [canvas] = surface(rowHeight * data.ranks.length, "Each rank's peak", (pen, width) => {
    const paints = Object.fromEntries(names.map((name) => [name, colour(TONES[name])]));
    const [soft, every] = [colour("soft"), Math.ceil(14 / rowHeight)];
    const scale = (width - 2 * LABEL_WIDTH) / most;
    // Where rows are under a pixel high, the fullest are drawn last.
    for (const [index, row] of [...data.ranks.entries()].sort((a, b) => a[1].peak_bytes - b[1].peak_bytes)) {
      let x = LABEL_WIDTH;
      for (const name of names) {
        pen.fillStyle = paints[name];
        pen.fillRect(x, index * rowHeight, (row.by_category[name] ?? 0) * scale, Math.max(rowHeight - (rowHeight > 6 ? 2 : 0), 1));
        x += (row.by_category[name] ?? 0) * scale;
      }
      if (index % every) continue;
      const y = Math.max((index + 0.5) * rowHeight, 6);
      Object.assign(pen, { fillStyle: soft, textAlign: "right" }).fillText(`rank ${row.rank}`, LABEL_WIDTH - 6, y);
      if (every === 1) Object.assign(pen, { textAlign: "left" }).fillText(bytes(row.peak_bytes), x + 6, y);
    }
  });
  inspect(canvas, {
    rows: data.ranks.length,
    cellAt: (_, y) => [Math.floor(y / rowHeight), 0],
    pointOf: (row) => [LABEL_WIDTH, (row + 0.5) * rowHeight],
    describe: (row) => [`Rank ${data.ranks[row].rank}: ${bytes(data.ranks[row].peak_bytes)}`, ...sizeLines(data.ranks[row].by_category)].join("\n"),
  });
  const columns = [["Rank", "rank", String], ["Device", "device"], ["Peak", "peak_bytes", bytes], ["Reserved", "reserved_bytes", bytes]];
  const table = sortableTable([...columns, ...names.map((name) => [data.categories[name], name, bytes])], data.ranks.map((row) => ({ ...row, ...row.by_category })));
  section("ranks", "Ranks", "Each at its own peak.", card(canvas, categoryKey(names)), table);
}

function comparisonSection({ by_category: categories, by_module: modules, by_line: lines, by_rank: ranks }) {
  const signed = (size) => `${size < 0 ? "−" : "+"}${bytes(Math.abs(size))}`;
  const named = categories.map((change) => ({ ...change, name: data.categories[change.name] }));
  const tables = Object.entries({ What: named, Module: modules, Line: lines, Rank: ranks.length > 1 ? ranks : [] }).map(([heading, changes]) => {
    const rows = changes.map((change) => ({ ...change, growth: change.after_bytes - change.before_bytes }));
    return rows.length && sortableTable([[heading, "name"], ["Before", "before_bytes", bytes], ["After", "after_bytes", bytes], ["Change", "growth", signed]], rows);
  });
  section("changes", "What changed", "At the peak of each run's fullest rank.", tables);
}

introduce();
const fullestRank = data.ranks.find((row) => row.peak_bytes === data.peak_bytes);
facts([
  ["Peak", bytes(data.peak_bytes)],
  fullestRank.reserved_bytes && ["Reserved", bytes(fullestRank.reserved_bytes)],
  fullestRank.capacity_bytes && ["Capacity", bytes(fullestRank.capacity_bytes)],
  ["Ranks", figure(data.ranks.length)],
  fullestRank.steps && ["Steps", figure(fullestRank.steps)],
]);
if (data.findings.length) section("findings", "Findings", "", data.findings.map(memoryFinding));
if (data.comparison) comparisonSection(data.comparison);
const saving = (size, fix) => (size < 0 ? `${bytes(-size)} more` : `${fix.upper_bound ? "at most " : ""}${bytes(size)}`);
const fixColumns = [["Fix", "summary"], ["New peak", "predicted_peak_bytes", bytes], ["Saves", "saved_bytes", saving], ["Peak then in", "peak_phase"]];
const fixAdvice = data.fixes.filter((fix) => fix.advice).map((fix) => el("li", {}, el("b", {}, `${fix.summary}. `), fix.advice));
const fixNote = `From a replay of the allocations. ${data.largest_micro_batch?.summary ?? ""}`;
if (data.fixes.length) section("fixes", "What a fix would save", fixNote, sortableTable(fixColumns, data.fixes), fixAdvice.length && card(el("ul", {}, fixAdvice)));
if (data.details.length) rankSection();
if (data.ranks.length > 1) ranksSideBySide();
warningSection();
repaintAll();
