// Building blocks of every page. Strings only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const painters = [];

function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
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
const percent = (share) => `${(100 * share).toFixed(Math.abs(share) < 0.0995 ? 1 : 0)}%`;
const words = (name) => name.replaceAll("_", " ");

// A canvas cannot use light-dark(), so it asks an element what the colour came to.
function colour(name) {
  const probe = document.body.appendChild(el("i", { style: `color: var(--${name})` }));
  const value = getComputedStyle(probe).color;
  probe.remove();
  return value;
}

function section(id, title, note, ...children) {
  document.getElementById("contents").append(el("a", { href: `#${id}` }, title));
  const node = el("section", { id }, el("h2", {}, title), el("p", { className: "note" }, note), ...children);
  return document.getElementById("main").appendChild(node);
}

const card = (...children) => el("div", { className: "card" }, ...children);

function facts(pairs) {
  const items = pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)));
  document.getElementById("main").append(el("dl", { className: "facts" }, items));
}

function legend(entries) {
  const items = entries.map(([name, paint]) => el("span", {}, el("i", { style: `background: ${paint}` }), name));
  return el("div", { className: "legend" }, items);
}

function warningSection(warnings, more) {
  const items = [...warnings, ...(more ? [`${more} more are in the output of --json.`] : [])];
  const list = el("ul", {}, items.map((warning) => el("li", {}, warning)));
  section("missing", "Missing or repaired", "", card(items.length ? list : "Nothing was missing or repaired."));
}

function tooltip(node, describe) {
  const tip = document.getElementById("tip");
  node.addEventListener("pointermove", (event) => {
    const box = node.getBoundingClientRect();
    tip.textContent = describe(event.clientX - box.left, event.clientY - box.top) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  });
  node.addEventListener("pointerleave", () => (tip.hidden = true));
}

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
  painters.push(repaint);
  return [canvas, repaint];
}

const repaintAll = () => painters.forEach((repaint) => repaint());
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
darkSystem.addEventListener("change", repaintAll);
addEventListener("resize", repaintAll);
document.getElementById("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  settings.theme = (settings.theme ? settings.theme === "dark" : darkSystem.matches) ? "light" : "dark";
  repaintAll();
});
