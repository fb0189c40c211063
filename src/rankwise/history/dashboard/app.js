// Loads the data, and shows the view that the address asks for. A menu changes the view in place, and keeps the focus.

const loading = new Map();
const menus = el("div", { className: "filters" });
const notice = el("p", { id: "notice", className: "card caution", role: "status", hidden: true });
let stamp, shown = Promise.resolve();

function received(name, file) {
  // A server's files must be of one moment, since they point into each other.
  if (file.error) loading.get(name).reject(new Error(file.error));
  else if ((stamp ??= file.stamp) === file.stamp) loading.get(name).resolve(file.content);
  else loading.get(name).reject(new Error("The results changed just now. Load the page again."));
}

// A server calls this after `received` if the results that it gave are not the store's latest.
function notify(text) {
  Object.assign(notice, { textContent: text, hidden: false });
}

function load(name) {
  if (!loading.has(name)) {
    const request = {};
    request.promise = new Promise((resolve, reject) => Object.assign(request, { resolve, reject }));
    loading.set(name, request);
    const onerror = () => request.reject(new Error(`data/${name}.js is missing. A static site compares only its latest 500 commits.`));
    document.head.append(el("script", { src: `data/${name}.js`, onerror }));
  }
  return loading.get(name).promise;
}

// Adds a menu, or brings the one of that name up to date. Each choice is [value, text].
function setMenu(name, choices, chosen) {
  let select = menus.querySelector(`[name=${name}]`);
  if (!select) {
    select = el("select", { name, autocomplete: "off" });
    // Stepping through one menu with the arrow keys makes one entry in the browser's history.
    let isStepping = false;
    select.addEventListener("keydown", (event) => (isStepping = event.key.startsWith("Arrow")));
    select.addEventListener("pointerdown", () => (isStepping = false));
    select.addEventListener("change", () => {
      const target = address({ ...Object.fromEntries(new URLSearchParams(location.search)), [name]: select.value });
      const state = { steppedThrough: isStepping && name };
      history[isStepping && history.state?.steppedThrough === name ? "replaceState" : "pushState"](state, "", target);
      show();
    });
    menus.append(el("label", {}, name, select));
  }
  const listed = JSON.stringify(choices);
  if (select.dataset.choices !== listed) select.replaceChildren(...choices.map(([value, text]) => el("option", { value }, text)));
  select.dataset.choices = listed;
  select.value = chosen;
}

function setFilterMenus(index) {
  for (const name of FILTERS) {
    const values = new Set([...index.series.filter(filterTest(name)).map((series) => series[name]), asked(name)]);
    setMenu(name, [["", "all"], ...[...values].filter(Boolean).sort().map((value) => [value, value])], asked(name));
  }
}

async function loadIndex() {
  const index = await load("index");
  if (!index) return null;
  const series = index.series.map((row) => Object.fromEntries(row.map((value, at) => [index.columns[at], value])));
  if (index.private) document.querySelector(".brand").append(" (with private results)");
  return { ...index, series, places: new Map(index.commits.map(({ id }, at) => [id, at])) };
}

async function showView() {
  const index = await indexLoaded;
  while (menus.nextSibling) menus.nextSibling.remove();
  if (!index) return headline("No results yet", "Add some with `rankwise history add FILE`.");
  document.getElementById("contents").replaceChildren(link({}, "Overview"), link({ view: "compare" }, "Compare commits"));
  if (asked("series")) return seriesView(index);
  const compares = ["view", "base", "head"].some(asked);
  if (compares) setCommitMenus(index);
  setFilterMenus(index);
  return compares ? compareView(index) : overview(index);
}

// One view at a time, since each waits for its data.
function show() {
  delete main.dataset.ready;
  shown = shown.then(showView).catch((error) => headline("This page cannot be shown", error.message)).then(() => {
    repaintAll();
    main.dataset.ready = "true";
  });
}

main.append(notice, menus);
const indexLoaded = loadIndex();
addEventListener("popstate", show);
show();
