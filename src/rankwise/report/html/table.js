// A sortable table. A column is [heading, key, format]; one with no format holds text, which a fourth item may link.

function sortableTable(columns, rows) {
  const firstRows = 12;
  const body = el("tbody");
  const more = el("button", { hidden: rows.length <= firstRows }, `Show all ${figure(rows.length)} rows`);
  const shown = columns.filter(([, key]) => rows.some((row) => row[key] !== null && row[key] !== ""));
  rows = [...rows];

  function cell([, key, format, linked], row) {
    if (!format) return el("td", { className: "text", title: row[key] ?? "" }, linked ? linked(row) : row[key]);
    return el("td", {}, row[key] === null ? "–" : format(row[key], row));
  }

  function fill() {
    const visible = more.hidden ? rows : rows.slice(0, firstRows);
    body.replaceChildren(...visible.map((row) => el("tr", {}, shown.map((column) => cell(column, row)))));
  }

  const heads = shown.map(([heading, key, format]) => {
    const head = el("th", { className: format ? "" : "text", scope: "col" }, el("button", {}, heading));
    head.addEventListener("click", () => {
      const rising = head.ariaSort ? head.ariaSort === "descending" : !format;
      heads.forEach((other) => (other.ariaSort = null));
      head.ariaSort = rising ? "ascending" : "descending";
      const order = (a, b) => (format ? a - b : a.localeCompare(b, "en", { numeric: true })) * (rising ? 1 : -1);
      const lacks = (row) => row[key] === null;
      rows.sort((a, b) => (lacks(a) || lacks(b) ? lacks(a) - lacks(b) : order(a[key], b[key])));
      fill();
    });
    return head;
  });
  more.addEventListener("click", () => {
    more.hidden = true;
    fill();
  });
  fill();
  const table = el("table", {}, el("thead", {}, el("tr", {}, heads)), body);
  return rows.length ? card(el("div", { className: "sheet" }, table), more) : card("The traces hold none.");
}
