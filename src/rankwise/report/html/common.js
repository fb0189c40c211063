// Building blocks of every page. Strings only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const painters = new Map(); // by the node that each paints
const main = document.getElementById("main");

function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(3).filter(Boolean));
  return node;
}

function figure(value) {
  const size = Math.abs(value);
  const digits = size >= 99.95 || Number.isInteger(value) ? 0 : size >= 1 ? 1 : 2;
  return size && size < 0.1 ? `${+value.toPrecision(2)}` : value.toLocaleString("en", { maximumFractionDigits: digits });
}

function scaled(value, units) {
  const step = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log10(Math.abs(value) || 1) / 3)));
  return `${figure(value / 1000 ** step)} ${units[step]}`;
}

const duration = (us) => scaled(us, ["µs", "ms", "s"]);
const bytes = (size) => scaled(size, ["B", "kB", "MB", "GB"]);
const words = (name) => name.replaceAll("_", " ");
const many = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

// It says 100% only if nothing is lacking.
function percent(share) {
  if (share >= 0.995 && share < 1) return `${Math.min(Math.floor(1000 * share), 999) / 10}%`;
  return `${(100 * share).toFixed(Math.abs(share) < 0.0995 ? 1 : 0)}%`;
}

// A sentence that was written for the terminal, with its units and its commands set as on the rest of the page.
function prose(text) {
  const pieces = text.replace(/(\d) us\b/g, "$1 µs").split(/`([^`]+)`/);
  return pieces.map((piece, at) => (at % 2 ? el("code", {}, piece) : piece));
}

// A canvas cannot use light-dark(), so it asks an element what the colour came to.
function colour(name) {
  const probe = document.body.appendChild(el("i", { style: `color: var(--${name})` }));
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function section(id, title, note, ...children) {
  document.getElementById("contents").append(el("a", { href: `#${id}` }, title));
  const node = el("section", { id }, el("h2", {}, title), el("p", { className: "note" }, prose(note)), ...children);
  return main.appendChild(node);
}

const card = (...children) => el("div", { className: "card" }, ...children);

function facts(pairs) {
  const items = pairs.filter(Boolean).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, prose(value))));
  main.append(el("dl", { className: "facts" }, items));
}

function legend(entries) {
  const items = entries.map(([name, paint]) => el("span", {}, el("i", { style: `background: ${paint}` }), name));
  return el("div", { className: "legend" }, items);
}

const WARNINGS_AT_THE_TOP = 4;
const warningItems = (warnings) => warnings.map((warning) => el("li", {}, prose(warning)));

// Under the headline: what the page is of, and the warnings, of which the gravest come first.
function introduce() {
  const inputs = data.inputs.map(([name, input]) => el("span", {}, `${name}: `, el("code", {}, input), " "));
  main.append(el("p", { className: "inputs" }, inputs));
  const later = data.warnings.length + data.more_warnings - WARNINGS_AT_THE_TOP;
  const link = later > 0 && el("li", {}, el("a", { href: "#missing" }, many(later, "more warning")));
  if (!data.warnings.length) return;
  const items = warningItems(data.warnings.slice(0, WARNINGS_AT_THE_TOP));
  main.append(el("ul", { id: link ? "warnings" : "missing", className: "card caution", ariaLabel: "Warnings" }, items, link));
}

function warningSection() {
  const more = data.more_warnings ? [`${figure(data.more_warnings)} more are in the output of --json.`] : [];
  const items = warningItems([...data.warnings, ...more]);
  if (items.length > WARNINGS_AT_THE_TOP) section("missing", "Missing or repaired", "", card(el("ul", {}, items)));
}

const [tip, cursor] = ["tip", "cursor"].map((id) => document.getElementById(id));

function showTip(x, y, text) {
  tip.textContent = text ?? "";
  tip.hidden = !text;
  tip.style.left = `${Math.max(0, Math.min(x + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(y + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

// For the keyboard, which has no pointer to show what the tip is about.
function showTipAt(node, x, y, text) {
  const box = node.getBoundingClientRect();
  Object.assign(cursor, { hidden: false, style: `left: ${box.left + x}px; top: ${box.top + y}px` });
  showTip(box.left + x, box.top + y, text);
}

function hideTip() {
  tip.hidden = cursor.hidden = true;
}

function tooltip(node, describe) {
  node.addEventListener("pointermove", (event) => {
    const box = node.getBoundingClientRect();
    cursor.hidden = true;
    showTip(event.clientX, event.clientY, describe(event.clientX - box.left, event.clientY - box.top));
  });
  node.addEventListener("pointerleave", hideTip);
}

function onKeys(node, actions) {
  node.tabIndex = 0;
  node.addEventListener("blur", hideTip);
  node.addEventListener("keydown", (event) => {
    const action = { Escape: hideTip, ...actions }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}

// Makes a chart's cells readable by pointer and by keyboard. `cellAt` and `pointOf` turn [x, y] into [row, column] and back.
function inspect(node, { rows = 1, columns = 1, start = [0, 0], cellAt, pointOf, describe, pick }) {
  const isInside = ([row, column]) => row >= 0 && row < rows && column >= 0 && column < columns;
  let [row, column] = start;
  function move(down, across) {
    row = Math.max(0, Math.min(row + down, rows - 1));
    column = Math.max(0, Math.min(column + across, columns - 1));
    showTipAt(node, ...pointOf(row, column), describe(row, column));
  }
  tooltip(node, (x, y) => (isInside(cellAt(x, y)) ? describe(...cellAt(x, y)) : null));
  onKeys(node, {
    ArrowLeft: () => move(0, -1),
    ArrowRight: () => move(0, 1),
    ArrowUp: () => move(-1, 0),
    ArrowDown: () => move(1, 0),
    PageUp: () => move(-Math.ceil(rows / 10), 0),
    PageDown: () => move(Math.ceil(rows / 10), 0),
    Home: () => move(0, -columns),
    End: () => move(0, columns),
    ...(pick && { Enter: () => pick(row, column) }),
  });
  node.addEventListener("focus", () => node.matches(":focus-visible") && requestAnimationFrame(() => document.activeElement === node && move(0, 0)));
  node.addEventListener("click", (event) => {
    const box = node.getBoundingClientRect();
    const cell = cellAt(event.clientX - box.left, event.clientY - box.top);
    if (pick && isInside(cell)) pick(...cell);
  });
}

const onRepaint = (node, paint) => painters.set(node, paint);

// Returns a canvas, and the function that repaints it. Every canvas is repainted when the size or the theme changes.
function surface(height, label, paint) {
  const canvas = el("canvas", { style: `height: ${height}px`, role: "img", ariaLabel: label });
  function repaint() {
    const width = canvas.clientWidth;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    paint(pen, width);
  }
  onRepaint(canvas, repaint);
  return [canvas, repaint];
}

function repaintAll() {
  painters.forEach((paint, node) => (node.isConnected ? paint() : painters.delete(node)));
}

// A sandboxed frame refuses all storage, and then the theme lasts only until the page is closed.
function storedTheme(theme) {
  try {
    return theme ? localStorage.setItem("rankwise theme", theme) : localStorage.getItem("rankwise theme");
  } catch {
    return null;
  }
}

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const rootSettings = document.documentElement.dataset;
rootSettings.theme = storedTheme() ?? "";
darkSystem.addEventListener("change", repaintAll);
addEventListener("resize", repaintAll);
document.getElementById("theme").addEventListener("click", () => {
  rootSettings.theme = (rootSettings.theme ? rootSettings.theme === "dark" : darkSystem.matches) ? "light" : "dark";
  storedTheme(rootSettings.theme);
  repaintAll();
});
