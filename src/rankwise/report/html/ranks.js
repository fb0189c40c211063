// Charts with one row for each rank. In a large job a row is under a pixel high, and the largest values are drawn last.

const marked = new Set();
const rankCount = data.ranks.length;
const rowHeight = Math.min(26, 480 / rankCount);
const gutter = 62;
const rowGap = rowHeight > 6 ? 2 : 0;
const FULL_HEAT = 0.25; // of a step, waited by the other ranks on average
const SEARCH_FROM_RANKS = 9;

// The row of the rank that the others waited for most, if that is worth a label.
function worstRow() {
  if (!data.heat) return null;
  const { columns, lengths_us: lengths, values } = data.heat;
  const totals = data.ranks.map((_, row) => total(values.slice(row * columns.length, (row + 1) * columns.length)));
  const row = totals.indexOf(Math.max(...totals));
  return totals[row] >= 0.01 * total(lengths) ? { row, share: totals[row] / total(lengths) } : null;
}

const total = (values) => values.reduce((sum, value) => sum + value, 0);
const worst = worstRow();
const fullName = (rank) => `Rank ${rank.rank}${rank.host ? ` on ${rank.host}` : ""}`;

function paintRankLabels(pen) {
  const importance = (row) => 2 * marked.has(data.ranks[row].rank) + (row === worst?.row);
  const [blame, soft] = [colour("blame"), colour("soft")];
  const every = rowHeight >= 13 ? 1 : 2 ** Math.ceil(Math.log2(24 / rowHeight));
  const taken = [];
  for (const row of [...data.ranks.keys()].sort((a, b) => importance(b) - importance(a))) {
    const y = Math.max((row + 0.5) * rowHeight, 6);
    if ((!importance(row) && row % every) || taken.some((other) => Math.abs(other - y) < 12)) continue;
    taken.push(y);
    const isMarked = marked.has(data.ranks[row].rank);
    Object.assign(pen, { fillStyle: isMarked ? blame : soft, textAlign: "right" });
    pen.font = `${isMarked || (importance(row) && every > 1) ? "bold " : ""}11px system-ui, sans-serif`;
    pen.fillText(`rank ${data.ranks[row].rank}`, gutter - 6, y);
  }
}

function rankChart(title, paintRows, describe, key, columns = 1) {
  const height = rowHeight * rankCount + 22;
  const [canvas] = surface(height, title, (pen, width) => {
    paintRows(pen, width - gutter, height - 9);
    paintRankLabels(pen);
  });
  const cellWidth = () => (canvas.clientWidth - gutter) / columns;
  inspect(canvas, {
    rows: rankCount,
    columns,
    start: [worst?.row ?? 0, 0],
    cellAt: (x, y) => [Math.floor(y / rowHeight), Math.floor((x - gutter) / cellWidth())],
    pointOf: (row, column) => [gutter + (column + 0.5) * cellWidth(), (row + 0.5) * rowHeight],
    describe: (row, column) => `${fullName(data.ranks[row])}\n${describe(row, column)}`,
  });
  return card(el("h3", {}, title), canvas, key);
}

function heatMap() {
  const { columns, lengths_us: lengths, values } = data.heat;
  const shareOf = (cell) => values[cell] / lengths[cell % columns.length];
  const strong = [...values.keys()].filter((cell) => shareOf(cell) > FULL_HEAT / 100).sort((a, b) => shareOf(a) - shareOf(b));

  function paint(pen, width, axisAt) {
    const cellWidth = width / columns.length;
    const gap = cellWidth > 8 ? rowGap : 0;
    pen.fillStyle = colour("page");
    pen.fillRect(gutter, 0, width, rowHeight * rankCount - rowGap);
    pen.fillStyle = colour("blame");
    for (const cell of strong) {
      const heat = Math.min(shareOf(cell) / FULL_HEAT, 1);
      const [x, y] = [gutter + (cell % columns.length) * cellWidth, Math.floor(cell / columns.length) * rowHeight];
      pen.globalAlpha = heat;
      pen.fillRect(x, y, cellWidth - gap, Math.max(rowHeight - rowGap, heat > 0.2 ? 2.5 : rowHeight / 2));
    }
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("soft"), textAlign: "center" });
    const every = Math.ceil((7 * columns.at(-1).length + 10) / cellWidth);
    columns.forEach((name, index) => index % every || pen.fillText(name, gutter + (index + 0.5) * cellWidth, axisAt));
  }

  const whole = data.has_steps ? "the step" : "the trace";
  function describe(row, column) {
    const cell = row * columns.length + column;
    const waited = `others waited ${duration(values[cell])} for it on average, or ${percent(shareOf(cell))} of ${whole}`;
    return `${data.has_steps ? "Step " : "The "}${columns[column]}: ${waited}`;
  }

  const ramp = "linear-gradient(90deg, var(--page), var(--blame)); width: 70px";
  const most = rankCount >= SEARCH_FROM_RANKS && worst && `Most: rank ${data.ranks[worst.row].rank}, for ${percent(worst.share)} of the time.`;
  const key = legend([[`0 to ${percent(FULL_HEAT)} of ${whole} or more`, ramp]]);
  key.append(most || "");
  return rankChart(data.has_steps ? "Who made others wait, by step" : "Who made others wait", paint, describe, key, columns.length);
}

// Finds a rank by its number, or the ranks of a host by a part of its name.
function rankSearch(mark, isInTimeline) {
  if (rankCount < SEARCH_FROM_RANKS) return null;
  const answer = el("span", { role: "status" });
  function search(text) {
    const byNumber = data.ranks.filter((rank) => `${rank.rank}` === text.replace(/^rank */, ""));
    const onHost = (test) => data.ranks.filter((rank) => text && test((rank.host ?? "").toLowerCase()));
    const found = [byNumber, onHost((host) => host === text), onHost((host) => host.includes(text))].find((ranks) => ranks.length) ?? [];
    mark(found.map((rank) => rank.rank));
    if (!found.length) return text && "No rank or host matches.";
    const listed = found.slice(0, 8).map((rank) => rank.rank).join(", ") + (found.length > 8 ? ", …" : "");
    const who = found.length > 1 ? `${many(found.length, "rank")}: ${listed}.` : `${fullName(found[0])}.`;
    const waited = data.heat ? ` The other ranks waited ${duration(total(found.map((rank) => rank.caused_wait_us)))} in all for that.` : "";
    return `${who}${waited}${isInTimeline(found[0].rank) ? "" : " The timeline leaves it out."}`;
  }
  const input = el("input", { type: "search", placeholder: "Rank or host", ariaLabel: "Find a rank or host", autocomplete: "off" });
  input.addEventListener("input", () => (answer.textContent = search(input.value.trim().toLowerCase())));
  return el("div", { className: "tools" }, input, answer);
}

function breakdown() {
  const names = ["compute", "exposed communication, with waits", "exposed memory operations"];
  names.push(data.ranks.every((rank) => rank.cpu) ? "outside operators" : "idle");
  const tones = ["compute", "wait", "memory", "host"];
  const used = [...names.keys()].filter((at) => data.ranks.some((rank) => rank.parts[at]));
  const sum = (parts) => total(parts) || 1;

  function paint(pen, width, axisAt) {
    const paints = tones.map(colour);
    data.ranks.forEach(({ parts }, row) => {
      let x = gutter;
      parts.forEach((part, index) => {
        pen.fillStyle = paints[index];
        pen.fillRect(x, row * rowHeight, (width * part) / sum(parts), Math.max(rowHeight - rowGap, 1));
        x += (width * part) / sum(parts);
      });
    });
    pen.fillStyle = colour("soft");
    ["left", "center", "right"].forEach((textAlign, half) => {
      Object.assign(pen, { textAlign }).fillText(`${50 * half}%`, gutter + (half * width) / 2, axisAt);
    });
  }

  function describe(row) {
    const { parts } = data.ranks[row];
    return used.map((at) => `${names[at]}: ${duration(parts[at])} (${percent(parts[at] / sum(parts))})`).join("\n");
  }

  return rankChart("Where the time goes", paint, describe, legend(used.map((at) => [names[at], `var(--${tones[at]})`])));
}

function peakMemory() {
  const most = data.ranks.reduce((a, rank) => Math.max(a, rank.memory ?? 0), 0);
  if (!most) return null;

  function paint(pen, width, axisAt) {
    pen.fillStyle = colour("memory");
    data.ranks.forEach((rank, row) => {
      pen.fillRect(gutter, row * rowHeight, (width * (rank.memory ?? 0)) / most, Math.max(rowHeight - rowGap, 1));
    });
    Object.assign(pen, { fillStyle: colour("soft"), textAlign: "right" }).fillText(bytes(most), gutter + width, axisAt);
  }

  const describe = (row) => (data.ranks[row].memory === null ? "not recorded" : bytes(data.ranks[row].memory));
  return rankChart("Peak memory", paint, describe, legend([["allocated", "var(--memory)"]]));
}
