// Lays out the page of an analysis.

const timeline = stepTimeline();

function jumpTo(evidence) {
  function onclick() {
    timeline.show(evidence.rank, evidence.place, evidence.duration_us);
    document.getElementById("timeline").scrollIntoView();
  }
  return timeline.has(evidence.place) && el("button", { onclick }, "Show in the timeline");
}

function markingCard(finding) {
  const node = findingCard(finding, jumpTo);
  node.addEventListener("toggle", () => node.open && (markRanks(finding), repaintAll()));
  return node;
}

function markRanks(finding) {
  marked.clear();
  finding.ranks.forEach((rank) => marked.add(rank));
  if (finding.ranks.length) timeline.reveal?.(finding.ranks[0]);
}

function bandwidthChart() {
  const title = "Bandwidth against message size";
  const points = data.bandwidth.filter((row) => row.bus_gb_per_s).map((row) => ({
    x: row.size_bytes,
    y: row.bus_gb_per_s,
    series: row.kind,
    size: 5,
    text: `${row.kind} of ${bytes(row.size_bytes)}, ${row.group}\n${row.lower_bound ? "at least " : ""}${figure(row.bus_gb_per_s)} GB/s`,
  }));
  if (!points.length) return card(el("h3", {}, title), "No collective has a size. Record with --shapes or record_shapes=True.");
  return scatter(title, points, ["Message size", bytes], ["Bus GB/s", figure]);
}

function roofline() {
  const { rank, rows, peaks } = data.operators;
  const title = `Roofline of rank ${rank}${peaks ? ` on ${peaks.device}` : ""}`;
  const counted = rows.filter((row) => row.tflops && row.gb_per_s);
  if (!counted.length) return card(el("h3", {}, title), "No operator has countable shapes. Record with --shapes or record_shapes=True.");
  const points = counted.map((row) => ({
    x: (1000 * row.tflops) / row.gb_per_s,
    y: row.tflops,
    series: row.family,
    size: 3 + 7 * Math.sqrt(row.device_us / counted[0].device_us),
    text: `${row.name} ${row.shapes}\n${figure(row.tflops)} TFLOP/s, ${figure(row.gb_per_s)} GB/s, ${duration(row.device_us)}`,
  }));
  const dtypes = [...new Set(counted.filter((row) => row.bound === "compute").concat(counted[0]).map((row) => row.dtype))];
  const roofs = dtypes.filter((dtype) => peaks?.tflops[dtype] && peaks.gb_per_s).slice(0, 2).map((dtype) => {
    return { slope: peaks.gb_per_s / 1000, ceiling: peaks.tflops[dtype], name: `${dtype} peak` };
  });
  return scatter(title, points, ["FLOPs per byte", figure], ["TFLOP/s", figure], roofs);
}

const [matched, unmatched] = data.matched;
const path = Object.entries(data.path).slice(0, 3).map(([kind, share]) => `${percent(share)} ${words(kind)}`);
facts([
  ["Ranks", rankCount === data.world_size ? figure(rankCount) : `${figure(rankCount)} of ${figure(data.world_size)}`],
  ["Steps", data.steps],
  ["Collectives matched", matched + unmatched ? `${figure(matched)} of ${figure(matched + unmatched)}` : "none recorded"],
  ...(data.imbalance ? [["Imbalance", data.imbalance.replace(/(\d) us\b/g, "$1 µs")]] : []),
  ["Critical path", path.join(", ") || "unknown"],
  ["Replay error", percent(data.replay_error)],
]);
section("findings", "Findings", "What each fix alone would save. Click one for its evidence.",
  data.findings.length ? data.findings.map(markingCard) : card("Nothing costs 2% of the step or more."),
);
const memory = peakMemory();
const rankNotes = [
  data.has_stages && "Even in a healthy pipeline, the first and last stages make the others wait while it fills and drains.",
  !memory && "For peak memory too, record with --memory or profile_memory=True.",
];
section("ranks", "Ranks", rankNotes.filter(Boolean).join(" "),
  el("div", { className: "row" }, heatMap(), breakdown(), memory),
);
section("timeline", "Timeline", "All ranks on one clock. Drag to pan; double-click, or scroll with Ctrl held, to zoom.", timeline.node);
section("rates", "Rates", "Bandwidth counts the transfer alone. On the roofline, larger marks take more time.",
  el("div", { className: "row" }, bandwidthChart(), roofline()),
);
section("kernels", "Kernels", "Over the whole trace. On a CPU-only job these are the outermost operators.", sortableTable([
  ["Kernel", "name"], ["Calls", "count", figure], ["Average rank", "mean_us", duration],
  ["Slowest rank", "most_us", duration], ["Which", "rank", (rank) => `rank ${rank}`],
], data.kernels));
section("operators", "Operators", `Rank ${data.operators.rank}, over the whole trace.`, sortableTable([
  ["Operator", "name"], ["Shapes", "shapes"], ["Dtype", "dtype"], ["Calls", "count", figure], ["Time", "device_us", duration],
  ["TFLOP/s", "tflops", figure], ["GB/s", "gb_per_s", figure], ["Bound by", "bound"], ["Of peak", "peak_share", percent],
], data.operators.rows));
const rate = (value, row) => `${row.lower_bound ? "≥ " : ""}${figure(value)}`;
section("collectives", "Collectives", "Medians. Where members are missing, a bandwidth is a lower bound.", sortableTable([
  ["Kind", "kind"], ["Group", "group"], ["Size", "size_bytes", bytes], ["Count", "count", figure], ["Wait", "wait_us", duration],
  ["Transfer", "transfer_us", duration], ["Algorithm GB/s", "algorithm_gb_per_s", rate], ["Bus GB/s", "bus_gb_per_s", rate],
], data.bandwidth));
warningSection(data.warnings, data.more_warnings);
if (data.findings.length) markRanks(data.findings[0]);
repaintAll();
