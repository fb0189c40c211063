// One step of the ranks on one clock, with every event at its true time. Only the rows in view are drawn.

const LANE_NAMES = ["host", "device", "collectives"];
const SPAN_TONES = {
  compute: "compute", memory: "memory", host: "host", blocked: "line", communication: "communication", wait: "wait", unknown: "unknown",
};

// By rank: its spans, each of which was sent as five numbers.
function unpackSpans({ bounds, spans }) {
  const { kinds, names } = data.timeline;
  return bounds.slice(1).map((last, index) => {
    const own = [];
    for (let at = bounds[index], start = 0; at < last; at += 5) {
      const [gap, length, style, name, events] = spans.slice(at, at + 5);
      start += gap;
      own.push({ start, length, events, critical: style & 1, lane: (style >> 1) % 3, kind: kinds[Math.floor(style / 6)], name: names[name] });
    }
    return own;
  });
}

function timelineNote() {
  const { ranks, steps, all_ranks: allRanks, all_steps: allSteps } = data.timeline;
  const left = [
    steps.length < allSteps && `${figure(steps.length)} of ${many(allSteps, "step")}`,
    ranks.length < allRanks && `${figure(ranks.length)} of ${many(allRanks, "rank")}`,
  ].filter(Boolean);
  return [
    "Drag to pan, and double-click or scroll with Ctrl held to zoom.",
    "By keyboard, the arrows pan and choose a lane, + and - zoom, and the comma and the full stop step through its events.",
    left.length && `To keep the page small, it has ${left.join(" and ")}, with those of the evidence first. \`rankwise timeline\` gives any other.`,
  ].filter(Boolean).join(" ");
}

function timelineLegend(kinds) {
  const stripes = "repeating-linear-gradient(135deg, var(--wait) 0 2px, transparent 2px 4px)";
  const entries = [
    ["compute", "compute", "var(--compute)"],
    ["memory", "copies", "var(--memory)"],
    ["communication", data.matched[1] ? "transfer, or all of an unmatched collective" : "transfer", "var(--communication)"],
    ["wait", "waiting for another rank", stripes],
    ["host", "host work", "var(--host)"],
    ["blocked", "host blocked", "var(--line)"],
    ["pause", "loader, collection, checkpoint, compile or pause", "var(--pause)"],
  ];
  const used = new Set([...kinds].map((kind) => (kind in SPAN_TONES ? kind : "pause")));
  return legend([...entries.filter(([kind]) => used.has(kind)).map((entry) => entry.slice(1)), ["critical path", "var(--ink); height: 3px"]]);
}

function stepTimeline() {
  const { ranks, steps } = data.timeline;
  if (!steps.length) return null;
  const styles = new Set(steps.flatMap(({ spans }) => [...new Set(spans.filter((_, at) => at % 5 === 2))]));
  const lanes = [0, 1, 2].filter((lane) => [...styles].some((style) => (style >> 1) % 3 === lane));
  const left = 128, axisHeight = 22;
  const laneHeight = ranks.length <= 8 ? 17 : 11;
  const row = lanes.length * laneHeight + 8;
  const height = Math.min(ranks.length * row + axisHeight, 560);
  let step, spansOf, whole, from, to, pointed;
  const keyed = { track: 0, span: null }; // what the keyboard has chosen. Tracks count the lanes of all ranks

  const toX = (time) => left + ((time - from) / (to - from)) * (canvas.clientWidth - left);
  const toTime = (x) => from + ((x - left) / (canvas.clientWidth - left)) * (to - from);
  const toUs = (ticks) => (ticks * step.tick_ns) / 1000;
  const top = (index) => axisHeight + index * row - scroller.scrollTop;
  const indexOf = (track) => Math.floor(track / lanes.length);
  const trackTop = (track) => top(indexOf(track)) + (track % lanes.length) * laneHeight;

  function hatch(pen) {
    const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 });
    const brush = Object.assign(tile.getContext("2d"), { strokeStyle: colour("wait"), lineWidth: 1.6 });
    brush.stroke(new Path2D("M-1 7L7 -1M-1 1L1 -1M5 7L7 5"));
    return pen.createPattern(tile, "repeat");
  }

  function paintRow(pen, width, index, paints) {
    const [scale, rowTop] = [(width - left) / (to - from), top(index)];
    for (const span of spansOf[index]) {
      const x = Math.max(left + (span.start - from) * scale, left);
      const end = Math.min(left + (span.start + span.length - from) * scale, width);
      if (end < x) continue;
      const [y, length] = [rowTop + lanes.indexOf(span.lane) * laneHeight, Math.max(end - x, 0.6)];
      pen.fillStyle = paints[SPAN_TONES[span.kind] ?? "pause"];
      // Where there is room, a gap shows where one event ends and the next begins.
      pen.fillRect(x, y, length > 6 ? length - 0.7 : length, laneHeight - 2);
      if (span.critical) {
        pen.fillStyle = paints.ink;
        pen.fillRect(x, y + laneHeight - 4, length, 3);
      }
    }
    const blamed = marked.has(ranks[index]);
    Object.assign(pen, { fillStyle: blamed ? paints.blame : paints.ink, textAlign: "left" });
    pen.font = `${blamed ? "bold " : ""}11px system-ui, sans-serif`;
    pen.fillText(`rank ${ranks[index]}`, 0, rowTop + laneHeight / 2 - 1);
    Object.assign(pen, { fillStyle: paints.soft, textAlign: "right", font: "10px system-ui, sans-serif" });
    lanes.forEach((lane, at) => pen.fillText(LANE_NAMES[lane], left - 6, rowTop + (at + 0.5) * laneHeight - 1));
  }

  function paintAxis(pen, width, paints) {
    pen.fillStyle = paints.card;
    pen.fillRect(0, 0, width, axisHeight - 4);
    const rough = (toUs(to - from) * 110) / (width - left);
    const every = [1, 2, 5, 10].map((lead) => lead * 10 ** Math.floor(Math.log10(rough))).find((gap) => gap >= rough);
    for (let mark = Math.ceil(toUs(from) / every); mark * every < toUs(toTime(width - 50)); mark++) {
      const x = toX((mark * every * 1000) / step.tick_ns);
      Object.assign(pen, { fillStyle: paints.soft, textAlign: "left" }).fillRect(x, 2, 1, axisHeight - 8);
      pen.fillText(every >= 1000 ? `${+((mark * every) / 1000).toPrecision(9)} ms` : `${+(mark * every).toPrecision(9)} µs`, x + 4, 8);
    }
  }

  function paint(pen, width) {
    const used = ["pause", "ink", "soft", "blame", "card", "accent", ...Object.values(SPAN_TONES)];
    const paints = { ...Object.fromEntries(used.map((tone) => [tone, colour(tone)])), wait: hatch(pen) };
    const first = Math.floor(scroller.scrollTop / row);
    for (let index = first; index < ranks.length && top(index) < height; index++) paintRow(pen, width, index, paints);
    if (pointed && pointed.end >= from) {
      Object.assign(pen, { strokeStyle: paints.blame, lineWidth: 2 });
      const x = Math.max(toX(pointed.start), left);
      pen.strokeRect(x - 2, top(pointed.index) - 3, Math.max(toX(pointed.end) - x, 2) + 4, row - 3);
    }
    if (canvas.matches(":focus-visible")) {
      Object.assign(pen, { fillStyle: paints.accent }).fillRect(left - 4, trackTop(keyed.track), 3, laneHeight - 2);
    }
    paintAxis(pen, width, paints);
  }

  function view(start, end) {
    const length = Math.min(Math.max(end - start, 20), whole);
    from = Math.min(Math.max(start, 0), whole - length);
    to = from + length;
    repaint();
  }

  const zoom = (factor, at = (from + to) / 2) => view(at - (at - from) * factor, at + (to - at) * factor);
  const pan = (share) => view(from + share * (to - from), to + share * (to - from));
  const scrollTo = (index) => (scroller.scrollTop = index * row - height / 2);

  function choose(chosen) {
    [step, spansOf, pointed, keyed.span] = [chosen, unpackSpans(chosen), null, null];
    whole = spansOf.flat().reduce((last, span) => Math.max(last, span.start + span.length), 1);
    [from, to] = [0, whole];
    picker.value = steps.indexOf(step);
  }

  function describe(index, span) {
    const what = { wait: "waiting in", communication: "transfer of", blocked: "blocked, in" }[span.kind] ?? `${words(span.kind)},`;
    const together = span.events > 1 ? `, for ${figure(span.events)} events, of which that is the longest` : "";
    const times = `${duration(toUs(span.length))} from ${duration(toUs(span.start))}`;
    return `Rank ${ranks[index]}: ${what} ${span.name}\n${times}${together}${span.critical ? ", on the critical path" : ""}`;
  }

  function changeTrack(by) {
    keyed.track = Math.max(0, Math.min(keyed.track + by, ranks.length * lanes.length - 1));
    keyed.span = null;
    if (trackTop(keyed.track) < axisHeight || trackTop(keyed.track) > height - laneHeight) scrollTo(indexOf(keyed.track));
    repaint();
    showTipAt(canvas, left, trackTop(keyed.track) + laneHeight / 2, `Rank ${ranks[indexOf(keyed.track)]}, ${LANE_NAMES[lanes[keyed.track % lanes.length]]}`);
  }

  function stepThroughEvents(by) {
    const own = spansOf[indexOf(keyed.track)].filter((span) => span.lane === lanes[keyed.track % lanes.length]);
    const firstInView = own.find((span) => span.start + span.length > (pointed?.start ?? from));
    const span = keyed.span ? (own[own.indexOf(keyed.span) + by] ?? keyed.span) : firstInView;
    if (!span) return;
    keyed.span = span;
    if (span.start + span.length < from || span.start > to) view(span.start - (to - from) / 2, span.start + (to - from) / 2);
    const middle = (Math.max(span.start, from) + Math.min(span.start + span.length, to)) / 2;
    showTipAt(canvas, toX(middle), trackTop(keyed.track) + laneHeight / 2, describe(indexOf(keyed.track), span));
  }

  const [canvas, repaint] = surface(height, "Timeline of one step", paint);
  const filler = el("div", { style: `height: ${ranks.length * row + axisHeight - height}px` });
  const scroller = el("div", { className: "scroller", style: `height: ${height}px`, tabIndex: -1, onscroll: repaint }, canvas, filler);
  const options = [...steps].sort((a, b) => a.index - b.index).map((shown) => {
    return el("option", { value: steps.indexOf(shown) }, shown.number === null ? "Whole trace" : `Step ${shown.number}`);
  });
  const picker = el("select", { ariaLabel: "Step", autocomplete: "off", onchange: () => (choose(steps[picker.value]), repaint()) }, options);
  const button = (text, onclick) => el("button", { onclick }, text);
  const buttons = [button("Zoom in", () => zoom(0.5)), button("Zoom out", () => zoom(2)), button("Reset", () => view(0, whole))];

  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.25 : 0.8, toTime(event.offsetX));
  });
  canvas.addEventListener("dblclick", (event) => zoom(0.4, toTime(event.offsetX)));
  let draggedFrom = 0;
  canvas.addEventListener("pointerdown", (event) => (draggedFrom = event.clientX));
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons & 1) pan((draggedFrom - event.clientX) / (canvas.clientWidth - left));
    draggedFrom = event.clientX;
  });
  ["focus", "blur"].forEach((name) => canvas.addEventListener(name, repaint));
  const moving = (move) => () => (hideTip(), (keyed.span = null), move());
  onKeys(canvas, {
    ArrowLeft: moving(() => pan(-0.2)),
    ArrowRight: moving(() => pan(0.2)),
    ArrowUp: () => changeTrack(-1),
    ArrowDown: () => changeTrack(1),
    "+": moving(() => zoom(0.5)),
    "=": moving(() => zoom(0.5)),
    "-": moving(() => zoom(2)),
    Home: moving(() => view(0, whole)),
    ",": () => stepThroughEvents(-1),
    ".": () => stepThroughEvents(1),
  });
  tooltip(canvas, (x, y) => {
    const down = y - axisHeight + scroller.scrollTop;
    const [index, lane] = [Math.floor(down / row), lanes[Math.floor((down % row) / laneHeight)]];
    if (x < left || y < axisHeight || index >= ranks.length) return null;
    const within = (pixels) => {
      const [earliest, latest] = [toTime(x - pixels), toTime(x + pixels)];
      return spansOf[index].findLast((span) => span.lane === lane && span.start <= latest && earliest <= span.start + span.length);
    };
    const span = within(0) ?? within(1);
    return span && describe(index, span);
  });

  function show(rank, [stepIndex, timeNs], lengthUs) {
    choose(steps.find((shown) => shown.index === stepIndex));
    const start = (timeNs - step.origin_ns) / step.tick_ns;
    pointed = { index: ranks.indexOf(rank), start, end: start + (lengthUs * 1000) / step.tick_ns };
    keyed.track = pointed.index * lanes.length;
    const margin = Math.max(pointed.end - start, whole / 2000);
    scrollTo(pointed.index);
    view(start - margin, pointed.end + margin);
    canvas.focus({ preventScroll: true });
    document.getElementById("timeline").scrollIntoView();
  }

  choose(steps[0]);
  const key = timelineLegend([...styles].map((style) => data.timeline.kinds[Math.floor(style / 6)]));
  const draws = (rank) => ranks.includes(rank);
  return {
    node: card(el("div", { className: "tools" }, picker, buttons), scroller, key),
    note: timelineNote(),
    show,
    draws,
    reveal: (rank) => draws(rank) && scrollTo(ranks.indexOf(rank)),
    has: (rank, place) => draws(rank) && steps.some((shown) => shown.index === place?.[0]),
  };
}
