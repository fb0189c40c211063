// Lays out the page of a prediction: its plans side by side, each with its range.

const times = (ratio) => `${ratio.toFixed(2)}×`;
const optional = (format) => (value) => (value === null ? "" : format(value));
// The part of the labels that an axis has room for: the values, without the options' names.
const tick = (plan) => (plan.label.startsWith("--") ? plan.label.replace(/--\S+ /g, "") : "predicted");

// `valuesOf` gives a plan's low, likely and high value.
function rangeChart(title, valuesOf, recorded, format) {
  const values = data.plans.map(valuesOf);
  const places = data.plans.map((_, at) => at);
  function drawRanges(chart) {
    const [across, up] = [(x) => chart.valToPos(x, "x", true), (y) => chart.valToPos(y, "y", true)];
    const width = 3 * uPlot.pxRatio;
    chart.ctx.fillStyle = colour("soft");
    chart.ctx.fillRect(chart.bbox.left, up(recorded), chart.bbox.width, uPlot.pxRatio);
    chart.ctx.fillStyle = colour("compute");
    values.forEach(([low, , high], at) => chart.ctx.fillRect(across(at) - width / 2, up(high), width, up(low) - up(high)));
  }
  const everyNth = () => Math.ceil((data.plans.length * 6.5 * Math.max(...data.plans.map((plan) => tick(plan).length + 1))) / node.clientWidth);
  const { node, toPoint, toValue } = plot(280, title, () => ({
    data: [places, values.map(([, likely]) => likely)],
    series: [{}, marks("compute", MARKS[0][2], () => 5)],
    scales: { x: { time: false, range: [-0.5, places.length - 0.5] }, y: { range: [0, 1.1 * Math.max(recorded, ...values.flat())] } },
    axes: [axis((at) => tick(data.plans[at]), { splits: () => places.filter((at) => at % everyNth() === 0) }), axis(format, { size: 64 })],
    hooks: { drawAxes: [drawRanges] },
  }));
  inspect(node, {
    columns: places.length,
    cellAt: (x) => [0, Math.round(toValue(x))],
    pointOf: (_, at) => toPoint(at, values[at][1]),
    describe: (_, at) => `${data.plans[at].label}: ${format(values[at][1])}, from ${format(values[at][0])} to ${format(values[at][2])}`,
  });
  return card(el("h3", {}, title), node, legend([["Predicted, with its range", colour("compute")], ["As recorded", colour("soft")]]));
}

const stepTimes = (plan) => [plan.predicted_range_us[0], plan.predicted_step_us, plan.predicted_range_us[1]];
const throughputs = (plan) => stepTimes(plan).reverse().map((us) => (plan.throughput_ratio * plan.predicted_step_us) / Math.max(us, 1));
const changesTheBatch = data.plans.some((plan) => plan.microbatches_per_s !== null || plan.scaling_efficiency !== null);

introduce();
facts(data.figures);
section("plot", "Prediction", "",
  rangeChart("Step time", stepTimes, data.step_us, duration),
  changesTheBatch && rangeChart("Throughput, against the recorded", throughputs, 1, times));
const rows = data.plans.map((plan) => ({ ...plan, held: plan.activations_held && Math.max(...plan.activations_held) }));
tableSection("plans", "Plans", "", [
  ["Plan", "label"], ["Step", "predicted_step_us", duration], ["Range", "predicted_step_us", (_, plan) => plan.predicted_range_us.map(duration).join(" to ")],
  ["Throughput", "throughput_ratio", times], ["Micro-batches a second", "microbatches_per_s", optional(figure)],
  ["Scaling efficiency", "scaling_efficiency", optional(percent)], ["Most activations held", "held", optional(figure)], ["Confidence", "confidence"],
].filter(([, key]) => rows.some((row) => row[key] !== null)), rows);
if (data.assumptions.length) section("assumptions", "Assumptions", "", card(el("ul", {}, warningItems(data.assumptions))));
warningSection();
repaintAll();
