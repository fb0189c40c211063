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
  const [height, top, bottom] = [260, 26, 236];
  // A few stalls must not flatten the rest, so the axis stops at three times the longest of most bins.
  const sorted = [...chart.mean_us].sort((a, b) => a - b);
  const wanted = Math.min(Math.max(...chart.longest_us), 3 * sorted[Math.floor(0.9 * (sorted.length - 1))]) || 1;
  const power = 10 ** Math.floor(Math.log10(wanted / 4));
  const most = 4 * power * [1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10, 15].find((factor) => 4 * power * factor > wanted);
  const yOf = (us) => bottom - Math.min(us / most, 1) * (bottom - top);
  const [canvas] = surface(height, "Step time over the run, with the alerts marked", (pen, width) => {
    pen.textAlign = "right";
    for (let line = 0; line <= 4; line++) {
      pen.fillStyle = colour("line");
      pen.fillRect(LEFT, yOf((line * most) / 4), width - LEFT - 8, 1);
      pen.fillStyle = colour("soft");
      pen.fillText(line ? duration((line * most) / 4) : "0", LEFT - 6, yOf((line * most) / 4));
    }
    pen.fillStyle = colour("blame");
    pen.textAlign = "left";
    data.alerts.forEach((alert, index) => {
      const [from, to] = [xOf(alert.start_s, width), xOf(alert.end_s ?? lastTime, width)];
      pen.globalAlpha = 0.1;
      pen.fillRect(from, top, to - from, bottom - top);
      pen.globalAlpha = 1;
      pen.fillRect(from, top - 20, 1.5, bottom - top + 20);
      pen.fillText(`${index + 1}`, from + 5, top - 12);
    });
    const [longest, mean] = [colour("host"), colour("compute")];
    chart.start_s.forEach((start, bin) => {
      const [x, y] = [xOf(start, width), yOf(chart.mean_us[bin])];
      const wide = Math.max(xOf(chart.end_s[bin], width) - x, 1);
      pen.fillStyle = longest;
      pen.fillRect(x, yOf(chart.longest_us[bin]), wide, y - yOf(chart.longest_us[bin]));
      pen.fillStyle = mean;
      pen.fillRect(x, y - 1.5, wide, 3);
    });
    pen.fillStyle = colour("communication");
    data.profiles.forEach((profile) => pen.fillRect(xOf(profile.start_s, width) - 3, bottom - 8, 6, 8));
    timeAxis(pen, width, height - 10);
  });
  tooltip(canvas, (x) => {
    const bin = binAt(x, canvas.clientWidth);
    if (bin < 0) return null;
    const times = `${duration(chart.mean_us[bin])} on average, longest ${duration(chart.longest_us[bin])}`;
    return `From step ${figure(chart.step[bin])}, ${clock(chart.start_s[bin])}\n${times}`;
  });
  const entries = [["Mean step", "compute"], ["Longest step", "host"], ["Alert", "blame"], ["Profile", "communication"]];
  return card(canvas, legend(entries.map(([name, paint]) => [name, `var(--${paint})`])));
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
  tooltip(canvas, (x, y) => {
    const [bin, row] = [binAt(x, canvas.clientWidth), Math.floor(y / rowHeight)];
    if (bin < 0 || !rows[row]) return null;
    return `Rank ${rowName(row)}, from step ${figure(chart.step[bin])}\n${duration(rows[row][bin])} late a step`;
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
  return el("li", {}, `${alert.summary} `, linkTo(alert), tags, stacks);
}

function profileItem(profile) {
  const steps = `Steps ${figure(profile.first_step)} to ${figure(profile.first_step + profile.steps - 1)}`;
  return el("li", {}, el("b", {}, profile.attempt ? `${steps}, after restart ${profile.attempt}` : steps), `: ${profile.verdict} `, linkTo(profile));
}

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
warningSection(data.warnings, 0);
repaintAll();
