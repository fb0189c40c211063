// Lays out the page of a whole run. Both charts have the same axis of wall time.

const { chart, run } = data;
const LEFT = 64;
const firstTime = Math.min(run.started_s, ...chart.start_s);
const lastTime = Math.max(run.started_s + run.wall_s, firstTime + 0.001, ...chart.end_s);
const xOf = (time, width) => LEFT + ((time - firstTime) / (lastTime - firstTime)) * (width - LEFT - 8);
const clock = (time) => new Date(1000 * time).toLocaleString();

function span(seconds) {
  if (seconds < 120) return duration(1e6 * seconds);
  return seconds < 7200 ? `${figure(seconds / 60)} min` : `${figure(seconds / 3600)} h`;
}

function binAt(x, width) {
  const time = firstTime + ((x - LEFT) / (width - LEFT - 8)) * (lastTime - firstTime);
  return chart.start_s.findIndex((start, bin) => start <= time && time <= chart.end_s[bin]);
}

const middleOf = (bin) => (chart.start_s[bin] + chart.end_s[bin]) / 2;

function timeAxis(pen, width, y) {
  pen.fillStyle = colour("soft");
  const ticks = width < 500 ? 2 : 4;
  for (let tick = 0; tick <= ticks; tick++) {
    const seconds = (tick / ticks) * (lastTime - firstTime);
    pen.textAlign = tick === 0 ? "left" : tick === ticks ? "right" : "center";
    pen.fillText(tick ? span(seconds) : "start", xOf(firstTime + seconds, width), y);
  }
}

function stepTimeChart() {
  // A few stalls must not flatten the rest, so the axis stops at three times the longest of most bins.
  const sorted = [...chart.mean_us].sort((a, b) => a - b);
  const most = 1.1 * Math.min(Math.max(...chart.longest_us), 3 * sorted[Math.floor(0.9 * (sorted.length - 1))]) || 1;
  // Each bin is a stair, with a gap after it where no step ran, as during a restart.
  const stops = chart.start_s.flatMap((start, bin) => {
    const isJoined = chart.start_s[bin + 1] - chart.end_s[bin] < chart.end_s[bin] - start;
    return isJoined ? [[start, bin]] : [[start, bin], [chart.end_s[bin], bin], [chart.end_s[bin], null]];
  });
  const heights = (times) => stops.map(([, bin]) => (bin === null ? null : Math.min(times[bin], most)));
  function markAlerts(drawn) {
    data.alerts.forEach((alert, index) => {
      const start = Math.max(alert.start_s, firstTime) - firstTime;
      stripe(drawn, start, (alert.end_s ?? lastTime) - firstTime, colour("blame"), 0.1);
      stripe(drawn, start, start, colour("blame"));
      Object.assign(drawn.ctx, { fillStyle: colour("blame"), textAlign: "left", textBaseline: "bottom" });
      drawn.ctx.fillText(`${index + 1}`, drawn.valToPos(start, "x", true), drawn.bbox.top - 2);
    });
    data.profiles.forEach((profile) => stripe(drawn, profile.start_s - firstTime, profile.start_s - firstTime, colour("communication"), 0.6));
  }
  const { node, toPoint } = plot(260, "Step time over the run, with the alerts marked", () => ({
    data: [stops.map(([time]) => time - firstTime), heights(chart.longest_us), heights(chart.mean_us)],
    series: [{}, stairs("host"), stairs("compute", { width: 2 })],
    scales: { x: { time: false, range: [0, lastTime - firstTime] }, y: { range: [0, most] } },
    axes: [axis((seconds) => (seconds ? span(seconds) : "start"), { size: 26, space: 90 }), axis((us) => (us ? duration(us) : "0"), { size: LEFT })],
    padding: [20, 8, 0, 0],
    hooks: { draw: [markAlerts] },
  }));
  inspect(node, {
    columns: chart.step.length,
    cellAt: (x) => [0, binAt(x, node.clientWidth)],
    pointOf: (_, bin) => toPoint(middleOf(bin) - firstTime, Math.min(chart.mean_us[bin], most)),
    describe(_, bin) {
      const times = `${duration(chart.mean_us[bin])} on average, longest ${duration(chart.longest_us[bin])}`;
      return `From step ${figure(chart.step[bin])}, ${clock(chart.start_s[bin])}\n${times}`;
    },
  });
  const entries = [["Mean step", "compute"], ["Longest step", "host"], ["Alert", "blame"], ["Profile", "communication"]];
  return card(node, legend(entries.map(([name, paint]) => [name, `var(--${paint})`])));
}

function rankMap() {
  const rows = chart.late_us;
  const rowHeight = Math.max(4, Math.min(22, Math.floor(320 / rows.length)));
  const height = rows.length * rowHeight + 24;
  function rowName(row) {
    const first = row * chart.ranks_in_a_row;
    const last = Math.min(first + chart.ranks_in_a_row, data.world_size) - 1;
    return last > first ? `${first}-${last}` : `${first}`;
  }
  const [canvas] = surface(height, "How late each rank was, over the run", (pen, width) => {
    const [late, soft, line] = [colour("blame"), colour("soft"), colour("line")];
    rows.forEach((values, row) => {
      pen.fillStyle = line;
      pen.fillRect(LEFT, (row + 1) * rowHeight - 1, width - LEFT - 8, rowHeight > 8 ? 1 : 0);
      pen.fillStyle = late;
      values.forEach((us, bin) => {
        const x = Math.round(xOf(chart.start_s[bin], width));
        pen.globalAlpha = Math.min(us / chart.mean_us[bin] / 0.25, 1) || 0;
        pen.fillRect(x, row * rowHeight, Math.max(Math.round(xOf(chart.end_s[bin], width)) - x, 1), rowHeight - 1);
      });
      Object.assign(pen, { globalAlpha: 1, fillStyle: soft, textAlign: "right" });
      if (row % Math.ceil(14 / rowHeight) === 0) pen.fillText(rowName(row), LEFT - 6, Math.max((row + 0.5) * rowHeight, 6));
    });
    timeAxis(pen, width, height - 10);
  });
  inspect(canvas, {
    rows: rows.length,
    columns: chart.step.length,
    cellAt: (x, y) => [Math.floor(y / rowHeight), binAt(x, canvas.clientWidth)],
    pointOf: (row, bin) => [xOf(middleOf(bin), canvas.clientWidth), (row + 0.5) * rowHeight],
    describe: (row, bin) => `Rank ${rowName(row)}, from step ${figure(chart.step[bin])}\n${duration(rows[row][bin])} late a step`,
  });
  return card(canvas, legend([["Late by a quarter of the step or more", "var(--blame)"]]));
}

function shareTable(title, rows) {
  const items = rows.map(([name, amount, share]) => el("tr", {},
    el("td", { className: "text" }, name), el("td", {}, amount), el("td", {}, percent(share)),
    el("td", { style: "width: 30%; --tone: var(--accent)" }, el("span", { className: "meter" }, el("i", { style: `width: ${100 * share}%` }))),
  ));
  return card(el("h3", {}, title), items.length ? el("div", { className: "sheet" }, el("table", {}, items)) : "None.");
}

const linkTo = (item) => item.link && el("a", { href: item.link }, "Open the profile's diagnosis");

function alertItem(alert) {
  const stacks = alert.stacks.filter((group) => group.stack.length).map((group) => {
    return el("details", {}, el("summary", {}, `${group.who}: ${group.state}`), el("pre", { className: "sheet" }, group.stack.join("\n")));
  });
  const tags = el("span", { className: "tags" }, [words(alert.kind), alert.status, clock(alert.start_s)].join(" · "));
  return el("li", {}, prose(`${alert.summary} `), linkTo(alert), tags, stacks);
}

function profileItem(profile) {
  const steps = `Steps ${figure(profile.first_step)} to ${figure(profile.first_step + profile.steps - 1)}`;
  return el("li", {}, el("b", {}, profile.attempt ? `${steps}, after restart ${profile.attempt}` : steps), prose(`: ${profile.verdict} `), linkTo(profile));
}

introduce();
facts([
  ["Ranks", figure(data.world_size)],
  ["Steps", data.step_us ? `${figure(data.steps)} of ${duration(data.step_us)}` : figure(data.steps)],
  ["Wall time", span(run.wall_s)],
  ["State", run.state],
  ...(run.restarts ? [["Restarts", figure(run.restarts)]] : []),
]);
if (chart.step.length) {
  section("steps", "Step time", "The first step, which holds the job's start-up, is left out.", stepTimeChart());
  if (data.world_size > 1) {
    section("ranks", "Ranks", "How long after the median rank each reached its forward or its backward pass.", rankMap());
  }
}
section("alerts", "Alerts", "", card(data.alerts.length ? el("ol", {}, data.alerts.map(alertItem)) : "None was raised."));
const phaseTotal = Object.values(data.phases_us).reduce((sum, us) => sum + us, 0);
section("time", "Where the time went", "", el("div", { className: "row" },
  shareTable("Lost, of the wall time", data.lost.map((item) => [item.name, span(item.time_s), item.share])),
  shareTable("The average step", Object.entries(data.phases_us).map(([name, us]) => [name, duration(us), us / phaseTotal])),
));
section("findings", "Findings", "What each fix alone would save while its fault lasts.",
  data.findings.length ? data.findings.map((finding) => findingCard(finding)) : card("There are none."),
);
if (data.profiles.length) section("profiles", "Profiles", "", card(el("ul", {}, data.profiles.map(profileItem))));
warningSection();
repaintAll();
