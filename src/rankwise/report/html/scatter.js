// A scatter plot of the top four decades, on two logarithmic axes. Series differ in shape as well as in colour.

const MARKS = [
  ["compute", "●", "M-1 0a1 1 0 1 0 2 0a1 1 0 1 0 -2 0"],
  ["wait", "■", "M-.9 -.9h1.8v1.8h-1.8z"],
  ["communication", "▲", "M0 -1.2L1.1 .9H-1.1z"],
  ["unknown", "◆", "M0 -1.25L1.25 0L0 1.25L-1.25 0z"],
  ["pause", "▼", "M0 1.2L1.1 -.9H-1.1z"],
  ["host", "✚", "M-1.1 -.4h.7v-.7h.8v.7h.7v.8h-.7v.7h-.8v-.7h-.7z"],
];

// A point has x, y, series, size and text. A roof has a slope, a ceiling and a name.
function scatter(title, points, [xName, xFormat], [yName, yFormat], roofs = []) {
  const height = 320, left = 66, bottom = height - 38;
  const highest = Math.max(...points.map((point) => point.y));
  points = points.filter((point) => point.y > highest / 1e4);
  const series = [...new Set(points.map((point) => point.series))];
  const mark = (name) => MARKS[Math.min(series.indexOf(name), MARKS.length - 1)];
  const decades = (values) => {
    const powers = values.map(Math.log10);
    return [Math.floor(Math.min(...powers) - 0.1), Math.ceil(Math.max(...powers) + 0.1)];
  };
  const across = decades([...points.map((point) => point.x), ...roofs.map((roof) => roof.ceiling / roof.slope)]);
  const up = decades([...points.map((point) => point.y), ...roofs.map((roof) => roof.ceiling)]);
  const toX = (x) => left + ((Math.log10(x) - across[0]) / (across[1] - across[0])) * (canvas.clientWidth - left - 24);
  const toY = (y) => bottom - ((Math.log10(y) - up[0]) / (up[1] - up[0])) * (bottom - 8);

  const [canvas] = surface(height, title, (pen, width) => {
    const [soft, line] = [colour("soft"), colour("line")];
    const label = (text, x, y, textAlign) => Object.assign(pen, { fillStyle: soft, textAlign }).fillText(text, x, y);
    for (let power = across[0]; power <= across[1]; power++) {
      Object.assign(pen, { fillStyle: line }).fillRect(toX(10 ** power), 8, 1, bottom - 8);
      label(xFormat(10 ** power), toX(10 ** power), bottom + 11, "center");
    }
    for (let power = up[0]; power <= up[1]; power++) {
      Object.assign(pen, { fillStyle: line }).fillRect(left, toY(10 ** power), width - left - 24, 1);
      label(yFormat(10 ** power), left - 6, toY(10 ** power), "right");
    }
    label(xName, (left + width) / 2, height - 8, "center");
    pen.save();
    pen.rotate(-Math.PI / 2);
    label(yName, -bottom / 2, 7, "center");
    pen.restore();
    for (const { slope, ceiling, name } of roofs) {
      const start = Math.max(10 ** across[0], 10 ** up[0] / slope);
      Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 1.5 });
      pen.stroke(new Path2D(`M${toX(start)} ${toY(start * slope)}L${toX(ceiling / slope)} ${toY(ceiling)}H${width - 24}`));
      label(name, width - 28, toY(ceiling) + 9, "right");
    }
    const paints = new Map(series.map((name) => [name, [colour(mark(name)[0]), new Path2D(mark(name)[2])]]));
    for (const point of points) {
      const [fillStyle, path] = paints.get(point.series);
      pen.save();
      pen.transform(point.size, 0, 0, point.size, toX(point.x), toY(point.y));
      Object.assign(pen, { fillStyle, globalAlpha: 0.8 }).fill(path);
      pen.restore();
    }
  });
  tooltip(canvas, (x, y) => points.findLast((point) => Math.hypot(toX(point.x) - x, toY(point.y) - y) < point.size + 3)?.text);
  const key = series.map((name) => el("span", {}, el("b", { style: `color: var(--${mark(name)[0]})` }, mark(name)[1]), ` ${words(name)}`));
  return card(el("h3", {}, title), canvas, el("div", { className: "legend" }, key));
}
