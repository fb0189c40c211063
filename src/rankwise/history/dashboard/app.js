// Loads the data, and shows the view that the address asks for.

const loading = new Map();
let stamp;

function received(name, file) {
  // A server's files must be of one moment, since they point into each other.
  if ((stamp ??= file.stamp) === file.stamp) loading.get(name).resolve(file.content);
  else loading.get(name).reject(new Error("The results changed just now. Load the page again."));
}

function load(name) {
  if (!loading.has(name)) {
    const own = {};
    own.promise = new Promise((resolve, reject) => Object.assign(own, { resolve, reject }));
    loading.set(name, own);
    const onerror = () => own.reject(new Error(`data/${name}.js is missing. A static site compares only its latest 500 commits.`));
    document.head.append(el("script", { src: `data/${name}.js`, onerror }));
  }
  return loading.get(name).promise;
}

function filterBar(index) {
  const choosers = FILTERS.map((name) => {
    const others = (series) => filtered({ ...series, [name]: query.get(name) });
    const values = new Set([...index.series.filter(others).map((series) => series[name]), query.get(name)]);
    return chooser(name, [["", "all"], ...[...values].filter(Boolean).sort().map((value) => [value, value])]);
  });
  main.append(el("div", { className: "filters" }, choosers));
}

async function start() {
  const index = await load("index");
  if (!index) return headline("No results yet", "Add some with: rankwise history add FILE");
  index.series = index.series.map((row) => Object.fromEntries(row.map((value, at) => [index.columns[at], value])));
  index.places = new Map(index.commits.map(({ id }, at) => [id, at]));
  document.getElementById("contents").append(link({}, "Overview"), link({ view: "compare" }, "Compare commits"));
  if (index.private) document.querySelector(".brand").append(" (with private results)");
  if (query.get("series")) return seriesView(index);
  filterBar(index);
  return ["view", "base", "head"].some((name) => query.get(name)) ? compareView(index) : overview(index);
}

start()
  .catch((error) => headline("This page cannot be shown", error.message))
  .then(() => {
    repaintAll();
    main.dataset.ready = "true";
  });
