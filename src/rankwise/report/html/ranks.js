// Charts with one row for each rank. In a large job a row is under a pixel high, and the largest values are drawn last.

const marked = new Set();
const rankCount = data.ranks.length;
const rowHeight = Math.min(26, 480 / rankCount);
const gutter = 62;
const rowGap = rowHeight > 6 ? 2 : 0;

function rankChart(title, paintRows, describe, key) {
  const height = rowHeight * rankCount + 22;
  const [canvas] = surface(height, title, (pen, width) => {
    paintRows(pen, width - gutter, height - 9);
    const taken = [];
    const rows = [...data.ranks.keys()].sort((a, b) => marked.has(data.ranks[b].rank) - marked.has(data.ranks[a].rank));
    const [blame, soft] = [colour("blame"), colour("soft")];
    const every = rowHeight >= 13 ? 1 : 2 ** Math.ceil(Math.log2(24 / rowHeight));
    for (const row of rows) {
      const blamed = marked.has(data.ranks[row].rank);
      const y = Math.max((row + 0.5) * rowHeight, 6);
      if ((!blamed && row % every) || taken.some((other) => Math.abs(other - y) < 12)) continue;
      taken.push(y);
      Object.assign(pen, { fillStyle: blamed ? blame : soft, textAlign: "right" });
      pen.font = `${blamed ? "bold " : ""}11px system-ui, sans-serif`;
      pen.fillText(`rank ${data.ranks[row].rank}`, gutter - 6, y);
    }
  });
  tooltip(canvas, (x, y) => {
    const row = Math.floor(y / rowHeight);
    const rank = data.ranks[row];
    if (!rank || x < gutter) return null;
    return `Rank ${rank.rank}${rank.host ? ` on ${rank.host}` : ""}\n${describe(row, (x - gutter) / (canvas.clientWidth - gutter))}`;
  });
  return card(el("h3", {}, title), canvas, key);
}

function heatMap() {
  const { columns, values } = data.heat;
  const most = values.reduce((a, b) => Math.max(a, b), 0);
  const strong = [...values.keys()].filter((cell) => values[cell] > most / 100).sort((a, b) => values[a] - values[b]);

  function paint(pen, width, axis) {
    const cellWidth = width / columns.length;
    const gap = cellWidth > 8 ? rowGap : 0;
    pen.fillStyle = colour("page");
    pen.fillRect(gutter, 0, width, rowHeight * rankCount - rowGap);
    pen.fillStyle = colour("blame");
    for (const cell of strong) {
      pen.globalAlpha = values[cell] / most;
      const [x, y] = [gutter + (cell % columns.length) * cellWidth, Math.floor(cell / columns.length) * rowHeight];
      pen.fillRect(x, y, cellWidth - gap, Math.max(rowHeight - rowGap, values[cell] > most / 2 ? 2.5 : rowHeight / 2));
    }
    Object.assign(pen, { globalAlpha: 1, fillStyle: colour("soft"), textAlign: "center" });
    const every = Math.ceil((7 * columns.at(-1).length + 10) / cellWidth);
    columns.forEach((name, index) => index % every || pen.fillText(name, gutter + (index + 0.5) * cellWidth, axis));
  }

  function describe(row, across) {
    const column = Math.min(Math.floor(across * columns.length), columns.length - 1);
    const waited = duration(values[row * columns.length + column]);
    return `${data.has_steps ? "Step " : "The "}${columns[column]}: others waited ${waited} for it, in all`;
  }

  const ramp = "linear-gradient(90deg, var(--page), var(--blame)); width: 70px";
  const key = legend([[most ? `0 to ${duration(most)}, summed over the waiting ranks` : "No wait could be traced to a rank", ramp]]);
  return rankChart(data.has_steps ? "Who made others wait, by step" : "Who made others wait", paint, describe, key);
}

function breakdown() {
  const names = ["compute", "exposed communication, with waits", "exposed memory operations"];
  names.push(data.ranks.every((rank) => rank.cpu) ? "outside operators" : "idle");
  const tones = ["compute", "wait", "memory", "host"];
  const sum = (parts) => parts.reduce((a, b) => a + b, 0) || 1;

  function paint(pen, width, axis) {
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
      Object.assign(pen, { textAlign }).fillText(`${50 * half}%`, gutter + (half * width) / 2, axis);
    });
  }

  function describe(row) {
    const { parts } = data.ranks[row];
    return parts.map((part, index) => `${names[index]}: ${duration(part)} (${percent(part / sum(parts))})`).join("\n");
  }

  return rankChart("Where the time goes", paint, describe, legend(names.map((name, i) => [name, `var(--${tones[i]})`])));
}

function peakMemory() {
  const most = data.ranks.reduce((a, rank) => Math.max(a, rank.memory ?? 0), 0);
  if (!most) return null;

  function paint(pen, width, axis) {
    pen.fillStyle = colour("memory");
    data.ranks.forEach((rank, row) => {
      pen.fillRect(gutter, row * rowHeight, (width * (rank.memory ?? 0)) / most, Math.max(rowHeight - rowGap, 1));
    });
    Object.assign(pen, { fillStyle: colour("soft"), textAlign: "right" }).fillText(bytes(most), gutter + width, axis);
  }

  const describe = (row) => (data.ranks[row].memory === null ? "not recorded" : bytes(data.ranks[row].memory));
  return rankChart("Peak memory", paint, describe, legend([["allocated", "var(--memory)"]]));
}
