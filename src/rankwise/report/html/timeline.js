// One step of all ranks on one clock. Only the rows in view are drawn.

function stepTimeline() {
  const { ranks, costs, names, steps } = data.timeline;
  if (!steps.length) return { node: card("No step could be drawn."), has: () => false };
  const tones = { compute: "compute", memory: "memory", host: "host", communication: "communication", unknown: "unknown" };
  const laneNames = ["host", "device", "collectives"];
  const left = 128, axis = 22;
  const lanes = [0, 1, 2].filter((lane) => steps[0].spans.some((code, at) => at % 4 === 2 && (code >> 1) % 3 === lane));
  const laneHeight = ranks.length <= 8 ? 17 : 11;
  const row = lanes.length * laneHeight + 8;
  const height = Math.min(ranks.length * row + axis, 560);
  let step, whole, from, to, pointed;

  function* spansOf(index) {
    for (let at = 4 * step.bounds[index]; at < 4 * step.bounds[index + 1]; at += 4) {
      const [start, length, code, name] = step.spans.slice(at, at + 4);
      yield { start, length, critical: code & 1, lane: (code >> 1) % 3, cost: costs[Math.floor(code / 6)], name: names[name] };
    }
  }

  const toX = (time) => left + ((time - from) / (to - from)) * (canvas.clientWidth - left);
  const toTime = (x) => from + ((x - left) / (canvas.clientWidth - left)) * (to - from);
  const toUs = (ticks) => (ticks * step.tick_ns) / 1000;
  const top = (index) => axis + index * row - scroller.scrollTop;

  function hatch(pen) {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const brush = Object.assign(tile.getContext("2d"), { strokeStyle: colour("wait"), lineWidth: 1.6 });
    brush.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
    return pen.createPattern(tile, "repeat");
  }

  function paintRow(pen, width, index, paints) {
    for (const span of spansOf(index)) {
      const [x, end] = [Math.max(toX(span.start), left), Math.min(toX(span.start + span.length), width)];
      if (end < x) continue;
      const [y, length] = [top(index) + lanes.indexOf(span.lane) * laneHeight, Math.max(end - x, 0.6)];
      const tone = span.cost === "wait" ? "wait" : (tones[span.cost] ?? "pause");
      pen.fillStyle = paints[tone];
      pen.fillRect(x, y, length, laneHeight - 2);
      if (span.critical) {
        pen.fillStyle = paints.ink;
        pen.fillRect(x, y + laneHeight - 4, length, 3);
      }
    }
    const blamed = marked.has(ranks[index]);
    Object.assign(pen, { fillStyle: blamed ? paints.blame : paints.ink, textAlign: "left" });
    pen.font = `${blamed ? "bold " : ""}11px system-ui, sans-serif`;
    pen.fillText(`rank ${ranks[index]}`, 0, top(index) + laneHeight / 2 - 1);
    Object.assign(pen, { fillStyle: paints.soft, textAlign: "right", font: "10px system-ui, sans-serif" });
    lanes.forEach((lane, at) => pen.fillText(laneNames[lane], left - 6, top(index) + (at + 0.5) * laneHeight - 1));
  }

  function paint(pen, width) {
    const used = ["pause", "ink", "soft", "blame", "card", "line", ...Object.values(tones)];
    const paints = { ...Object.fromEntries(used.map((tone) => [tone, colour(tone)])), wait: hatch(pen) };
    const first = Math.floor(scroller.scrollTop / row);
    for (let index = first; index < ranks.length && top(index) < height; index++) paintRow(pen, width, index, paints);
    if (pointed) {
      Object.assign(pen, { strokeStyle: paints.blame, lineWidth: 2 });
      const x = Math.max(toX(pointed.start), left);
      pen.strokeRect(x - 2, top(pointed.index) - 3, Math.max(toX(pointed.end) - x, 2) + 4, row - 3);
    }
    pen.fillStyle = paints.card;
    pen.fillRect(0, 0, width, axis - 4);
    const rough = (toUs(to - from) * 110) / (width - left);
    const every = [1, 2, 5, 10].map((lead) => lead * 10 ** Math.floor(Math.log10(rough))).find((gap) => gap >= rough);
    for (let mark = Math.ceil(toUs(from) / every); mark * every < toUs(toTime(width - 50)); mark++) {
      const x = toX((mark * every * 1000) / step.tick_ns);
      Object.assign(pen, { fillStyle: paints.soft, textAlign: "left" }).fillRect(x, 2, 1, axis - 8);
      pen.fillText(every >= 1000 ? `${+((mark * every) / 1000).toPrecision(9)} ms` : `${+(mark * every).toPrecision(9)} µs`, x + 4, 8);
    }
  }

  function view(start, end) {
    const length = Math.min(Math.max(end - start, 20), whole);
    from = Math.min(Math.max(start, 0), whole - length);
    to = from + length;
    repaint();
  }

  const zoom = (factor, at = (from + to) / 2) => view(at - (at - from) * factor, at + (to - at) * factor);

  function choose(chosen) {
    [step, pointed, whole] = [chosen, null, 1];
    for (let at = 0; at < step.spans.length; at += 4) whole = Math.max(whole, step.spans[at] + step.spans[at + 1]);
    [from, to] = [0, whole];
    picker.value = steps.indexOf(step);
    caution.hidden = !step.sampled;
  }

  const [canvas, repaint] = surface(height, "Timeline of one step", paint);
  const filler = el("div", { style: `height: ${ranks.length * row + axis - height}px` });
  const scroller = el("div", { className: "scroller", style: `height: ${height}px`, onscroll: repaint }, canvas, filler);
  const caution = el("p", { className: "note" }, "Busy lanes are sampled to keep the page small. rankwise timeline has every event.");
  const options = [...steps].sort((a, b) => a.index - b.index).map((each) => {
    return el("option", { value: steps.indexOf(each) }, each.number === null ? "Whole trace" : `Step ${each.number}`);
  });
  const picker = el("select", { ariaLabel: "Step", onchange: () => (choose(steps[picker.value]), repaint()) }, options);
  const button = (text, onclick) => el("button", { onclick }, text);
  const buttons = [button("Zoom in", () => zoom(0.5)), button("Zoom out", () => zoom(2)), button("Reset", () => view(0, whole))];

  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.25 : 0.8, toTime(event.offsetX));
  });
  canvas.addEventListener("dblclick", (event) => zoom(0.4, toTime(event.offsetX)));
  canvas.addEventListener("pointermove", (event) => {
    const moved = toTime(event.movementX) - toTime(0);
    if (event.buttons & 1) view(from - moved, to - moved);
  });
  tooltip(canvas, (x, y) => {
    const down = y - axis + scroller.scrollTop;
    const [index, lane] = [Math.floor(down / row), lanes[Math.floor((down % row) / laneHeight)]];
    if (x < left || y < axis || index >= ranks.length) return null;
    const under = (span) => span.lane === lane && toX(span.start) <= x + 1 && x - 1 <= toX(span.start + span.length);
    const span = [...spansOf(index)].findLast(under);
    if (!span) return null;
    const what = { wait: "waiting in", communication: "transfer of" }[span.cost] ?? `${words(span.cost)}, mostly`;
    return `Rank ${ranks[index]}: ${what} ${span.name}\n${duration(toUs(span.length))}${span.critical ? ", on the critical path" : ""}`;
  });

  function show(rank, [stepIndex, timeNs], lengthUs) {
    choose(steps.find((each) => each.index === stepIndex));
    const start = (timeNs - step.origin_ns) / step.tick_ns;
    pointed = { index: ranks.indexOf(rank), start, end: start + (lengthUs * 1000) / step.tick_ns };
    const margin = Math.max(pointed.end - start, whole / 50);
    scroller.scrollTop = pointed.index * row - height / 2;
    view(start - margin, pointed.end + margin);
  }

  const stripes = "repeating-linear-gradient(135deg, var(--wait) 0 2px, transparent 2px 4px)";
  const key = legend([
    ["compute", "var(--compute)"],
    ["copies", "var(--memory)"],
    [data.matched[1] ? "transfer, or all of an unmatched collective" : "transfer", "var(--communication)"],
    ["waiting for another rank", stripes],
    ["host work", "var(--host)"],
    ["loader, collection, checkpoint, compile or pause", "var(--pause)"],
    ["unrecorded", "var(--unknown)"],
    ["critical path", "var(--ink); height: 3px"],
  ]);
  choose(steps[0]);
  const node = card(el("div", { className: "tools" }, picker, buttons), caution, scroller, key);
  const reveal = (rank) => (scroller.scrollTop = ranks.indexOf(rank) * row - height / 2);
  return { node, show, reveal, has: (place) => steps.some((each) => each.index === place?.[0]) };
}
