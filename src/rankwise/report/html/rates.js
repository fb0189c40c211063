// The charts of bandwidth and of the roofline. Each is left out where the job has nothing for it.

const RECORD_SHAPES = "Record with --shapes or record_shapes=True.";

function bandwidthChart() {
  const title = "Bandwidth against message size";
  const points = data.bandwidth.filter((row) => row.bus_gb_per_s).map((row) => ({
    x: row.size_bytes,
    y: row.bus_gb_per_s,
    series: row.kind,
    size: 5,
    text: `${row.kind} of ${bytes(row.size_bytes)}, ${row.group}\n${row.lower_bound ? "at least " : ""}${figure(row.bus_gb_per_s)} GB/s`,
  }));
  if (points.length) return scatter(title, points, ["Message size", bytes], ["Bus GB/s", figure]);
  const lacksSizes = data.bandwidth.length && data.bandwidth.every((row) => row.size_bytes === null);
  return lacksSizes && !data.has_shapes && card(el("h3", {}, title), `No collective has a size. ${RECORD_SHAPES}`);
}

function roofline() {
  const { rank, rows, peaks } = data.operators;
  const title = `Roofline of rank ${rank}${peaks ? ` on ${peaks.device}` : ""}`;
  const counted = rows.filter((row) => row.tflops && row.gb_per_s);
  if (!counted.length) return rows.length > 0 && !data.has_shapes && card(el("h3", {}, title), `No operator has shapes. ${RECORD_SHAPES}`);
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
