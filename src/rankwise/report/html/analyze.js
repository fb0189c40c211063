// Lays out the page of an analysis. What the job has nothing for is left out.

const timeline = stepTimeline();
const [matched, unmatched] = data.matched;
const rankName = (rank) => `rank ${rank}`;

function jumpTo(evidence) {
  const onclick = () => timeline.show(evidence.rank, evidence.place, evidence.duration_us);
  return timeline?.has(evidence.rank, evidence.place) && el("button", { onclick }, "Show in the timeline");
}

function markingCard(finding) {
  const node = findingCard(finding, jumpTo);
  node.addEventListener("toggle", () => node.open && markRanks(finding.ranks));
  return node;
}

function markRanks(ranks) {
  marked.clear();
  ranks.forEach((rank) => marked.add(rank));
  if (ranks.length) timeline?.reveal(ranks[0]);
  repaintAll();
}

function overviewFacts() {
  const path = Object.entries(data.path).slice(0, 3).map(([kind, share]) => `${percent(share)} ${words(kind)}`);
  facts([
    ["Ranks", rankCount === data.world_size ? figure(rankCount) : `${figure(rankCount)} of ${figure(data.world_size)}`],
    data.has_steps && ["Steps", data.steps],
    matched + unmatched && ["Collectives matched", `${figure(matched)} of ${figure(matched + unmatched)}`],
    data.imbalance && ["Imbalance", data.imbalance],
    path.length && ["Critical path", path.join(", ")],
    ["Replay error", percent(data.replay_error)],
  ]);
}

function rankSection() {
  const memory = peakMemory();
  const notes = [
    data.has_stages && "Even in a healthy pipeline, the first and last stages make the others wait while it fills and drains.",
    data.heat && "The first step's waits also hold the ranks' different start times.",
    !memory && "For peak memory too, record with --memory or profile_memory=True.",
  ];
  section("ranks", rankCount > 1 ? "Ranks" : "Time", notes.filter(Boolean).join(" "),
    rankSearch(markRanks, (rank) => timeline?.draws(rank)),
    el("div", { className: "row" }, data.heat && heatMap(), breakdown(), memory),
  );
}

function rateSection() {
  const charts = [bandwidthChart(), roofline()].filter(Boolean);
  const notes = [
    charts.some((chart) => chart.querySelector("[aria-label^=Bandwidth]")) && "Bandwidth counts the transfer alone.",
    charts.some((chart) => chart.querySelector("[aria-label^=Roofline]")) && "On the roofline, larger marks take more time.",
  ];
  if (charts.length) section("rates", "Rates", notes.filter(Boolean).join(" "), el("div", { className: "row" }, charts));
}

function kernelSections() {
  const what = data.has_device ? "" : " On a job with no device, these are the outermost operators.";
  const without = matched + unmatched ? " The kernels of collectives, such as NCCL's, are under Collectives." : "";
  const acrossRanks = [["Average rank", "mean_us", duration], ["Slowest rank", "most_us", duration], ["Which", "rank", rankName]];
  tableSection("kernels", "Kernels", `Over the whole trace.${what || without}`, [
    ["Kernel", "name"], ["Calls", "count", figure], ...(rankCount > 1 ? acrossRanks : [["Time", "mean_us", duration]]),
  ], data.kernels);
  tableSection("operators", "Operators", `Rank ${data.operators.rank}, over the whole trace.`, [
    ["Operator", "name"], ["Shapes", "shapes"], ["Dtype", "dtype"], ["Calls", "count", figure], ["Time", "device_us", duration],
    ["TFLOP/s", "tflops", figure], ["GB/s", "gb_per_s", figure], ["Bound by", "bound"], ["Of peak", "peak_share", percent],
  ], data.operators.rows);
}

function collectiveSections() {
  const rate = (value, row) => `${row.lower_bound ? "≥ " : ""}${figure(value)}`;
  const mostOften = (rank, row) => `rank ${rank}, ${row.last_rank_count} of ${row.matched}`;
  const note = [
    "The total and the longest include waiting. The other figures are medians.",
    data.bandwidth.some((row) => row.lower_bound) && "Where members are missing, a transfer may hold waiting, so its bandwidth is a lower bound.",
  ];
  tableSection("collectives", "Collectives", note.filter(Boolean).join(" "), [
    ["Kind", "kind"], ["Group", "group"], ["Size", "size_bytes", bytes], ["Count", "count", figure],
    ["Total", "total_us", duration], ["Longest", "longest_us", duration], ["Wait", "wait_us", duration],
    ["Transfer", "transfer_us", duration], ["Algorithm GB/s", "algorithm_gb_per_s", rate], ["Bus GB/s", "bus_gb_per_s", rate],
    ["Arrived last", "last_rank", mostOften],
  ], data.bandwidth.map((row) => ({ ...row, wait_us: row.matched ? row.wait_us : null })));
  tableSection("waits", "Longest waits", "The last to arrive may itself have been waiting for the rank that the wait leads back to.", [
    ["Kind", "kind"], ["Group", "group"], ["Step", "step", String], ["Size", "size_bytes", bytes], ["Wait", "wait_us", duration],
    ["Transfer", "transfer_us", duration], ["Arrived last", "last_rank", rankName], ["Leads back to", "blamed_rank", rankName],
  ], data.waits);
}

function fabricSection({ verdict, warnings, rows }) {
  const table = rows.length > 0 && sortableTable([
    ["Kind", "kind"], ["Group", "group"], ["Size", "size_bytes", bytes], ["Count", "count", figure],
    ["Bus GB/s", "bus_gb_per_s", figure], ["Benchmark", "fabric_bus_gb_per_s", figure], ["Share", "share", percent],
    ["Time lost", "excess_us", duration], ["Rough, since", "caveats"],
  ], rows.map((row) => ({ ...row, caveats: row.caveats.join(" ") })));
  const answer = card(prose(verdict), warnings.length > 0 && el("ul", {}, warnings.map((warning) => el("li", {}, prose(warning)))));
  section("fabric", "Fabric", "The job's transfers against the benchmark.", answer, table);
}

function servingSection({ answers, remark, latencies, components }) {
  const said = answers.length > 0 && card(el("ul", {}, answers.map((answer) => el("li", {}, prose(answer)))));
  const byBatch = sortableTable([
    ["Step", "step"], ["Batch", "batch_size", figure], ["Steps", "steps", figure], ["Median", "median_us", duration],
    ["p90", "p90_us", duration], ["p99", "p99_us", duration], ["Tokens/s", "tokens_per_s", figure],
  ], latencies.map((row) => ({ ...row, instead: { batch_size: "all" } })));
  const byComponent = components.map(([kind, rows]) => sortableTable([
    [`A ${kind} step goes to`, "name"], ["Time", "time_us", duration], ["Share", "share", percent],
    ["Gain if twice as fast", "gain_us", duration],
  ], rows));
  section("serving", "Serving", remark ?? "", said, byBatch, ...byComponent);
}

introduce();
overviewFacts();
section("findings", "Findings", data.findings.length ? "What each fix alone would save. Click one for its evidence." : "",
  data.findings.length ? data.findings.map(markingCard) : card("Nothing costs 2% of the step or more."),
);
if (data.serving) servingSection(data.serving);
if (data.fabric) fabricSection(data.fabric);
rankSection();
if (timeline) section("timeline", "Timeline", timeline.note, timeline.node);
rateSection();
kernelSections();
collectiveSections();
warningSection();
markRanks(data.findings[0]?.ranks ?? []);
