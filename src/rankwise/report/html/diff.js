// Lays out the page that compares two runs.

const signed = (us) => `${us > 0 ? "+" : ""}${duration(us)}`;
const describeRun = (run) => `${duration(run.step_us)}, from ${run.steps ? many(run.steps, "step") : "a whole trace"} on ${many(run.ranks, "rank")}`;
const widest = [data.kinds, data.kernels, data.operators, data.collectives, data.ranks].flat()
  .reduce((most, delta) => Math.max(most, Math.abs(delta.change_us)), 1e-9);

function swing(change) {
  const side = change > 0 ? "left: 50%; background: var(--pause)" : "right: 50%; background: var(--compute)";
  return el("span", { className: "swing" }, el("i", { style: `${side}; width: ${(50 * Math.abs(change)) / widest}%` }));
}

function deltaSection(id, title, heading, note, deltas) {
  const rows = deltas.map((delta) => ({
    ...delta,
    name: id === "kinds" ? words(delta.name) : delta.name,
    status: delta.status === "both" ? "" : delta.status,
    calls: delta.before_count || delta.after_count ? delta.after_count : null,
  }));
  const calls = (after, row) => (after === row.before_count ? "" : `${figure(row.before_count)} → `) + figure(after);
  tableSection(id, title, note, [
    [heading, "name"], ["New or gone", "status"], ["Calls", "calls", calls], ["Before", "before_us", duration],
    ["After", "after_us", duration], ["Change", "change_us", signed], ["Faster | slower", "change_us", swing],
  ], rows);
}

for (const delta of data.standing_out) {
  const grew = `${delta.change_us > 0 ? "grew" : "shrank"} by ${duration(Math.abs(delta.change_us))} a step`;
  main.querySelector(".lead").append(` On rank ${delta.rank}, ${delta.name} ${grew}, against ${signed(delta.others_change_us)} on the others.`);
}
introduce();
facts([
  ["Before", describeRun(data.before)],
  ["After", describeRun(data.after)],
  ["Change", `${signed(data.change_us)} (${percent(data.change_share)})`],
  ["Noise", data.noise_us === null ? "too few steps to tell" : `± ${duration(data.noise_us)}`],
]);
const perStep = "Time per step on the average rank.";
deltaSection("kinds", "By kind of work", "Kind", `${perStep} Kinds overlap, so they need not add up to the step.`, data.kinds);
deltaSection("ranks", "By rank", "Rank", "Each rank's own work per step, without waits and transfers.", data.ranks.length > 1 ? data.ranks : []);
tableSection("rank_work", "What changed where", "Each kernel, operator or pause, on the rank where its time per step changed most.", [
  ["Work", "name"], ["Rank", "rank", String], ["Before", "before_us", duration], ["After", "after_us", duration],
  ["Change", "change_us", signed], ["On the median other rank", "others_change_us", signed],
], data.rank_work);
deltaSection("kernels", "By kernel", "Kernel", perStep, data.kernels);
deltaSection("operators", "By operator", "Operator", "Host time per step on the average rank.", data.operators);
deltaSection("collectives", "By collective", "Collective", "Transfer time per step on the average rank.", data.collectives);
warningSection();
