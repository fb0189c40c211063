// Lays out the page that compares two runs.

const signed = (us) => `${us > 0 ? "+" : ""}${duration(us)}`;
const describeRun = (run) => `${duration(run.step_us)}, from ${run.steps || "no"} steps on ${figure(run.ranks)} ranks`;
const widest = [data.kinds, data.kernels, data.operators, data.collectives, data.ranks].flat()
  .reduce((most, delta) => Math.max(most, Math.abs(delta.change_us)), 1e-9);

function swing(change) {
  const side = change > 0 ? "left: 50%; background: var(--pause)" : "right: 50%; background: var(--compute)";
  return el("span", { className: "swing" }, el("i", { style: `${side}; width: ${(50 * Math.abs(change)) / widest}%` }));
}

function deltaSection(id, title, heading, note, deltas) {
  if (!deltas.length) return;
  const rows = deltas.map((delta) => ({
    ...delta,
    name: id === "kinds" ? words(delta.name) : delta.name,
    status: delta.status === "both" ? "" : delta.status,
    calls: delta.before_count || delta.after_count ? delta.after_count : null,
  }));
  const calls = (after, row) => (after === row.before_count ? "" : `${figure(row.before_count)} → `) + figure(after);
  section(id, title, note, sortableTable([
    [heading, "name"], ["New or gone", "status"], ["Calls", "calls", calls], ["Before", "before_us", duration],
    ["After", "after_us", duration], ["Change", "change_us", signed], ["Faster | slower", "change_us", swing],
  ], rows));
}

facts([
  ["Before", describeRun(data.before)],
  ["After", describeRun(data.after)],
  ["Change", `${signed(data.change_us)} (${percent(data.change_share)})`],
  ["Noise", data.noise_us === null ? "too few steps to tell" : `± ${duration(data.noise_us)}`],
]);
const perStep = "Time per step on the average rank.";
deltaSection("kinds", "By kind of work", "Kind", `${perStep} Kinds overlap, so they need not add up to the step.`, data.kinds);
deltaSection("ranks", "By rank", "Rank", "Each rank's own work per step, without waits and transfers.", data.ranks);
deltaSection("kernels", "By kernel", "Kernel", perStep, data.kernels);
deltaSection("operators", "By operator", "Operator", "Host time per step on the average rank.", data.operators);
deltaSection("collectives", "By collective", "Collective", "Transfer time per step on the average rank.", data.collectives);
warningSection(data.warnings, 0);
