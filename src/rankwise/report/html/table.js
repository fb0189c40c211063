// A sortable table. A column is [heading, key, format]; one with no format holds text, which a fourth item may link.
// A column with nothing in it is left out. On a narrow screen, each row becomes a block of labelled values.

function sortableTable(columns, unsorted) {
  const firstRows = 12;
  const rows = [...unsorted];
  const body = el("tbody");
  const more = el("button", { hidden: rows.length <= firstRows }, `Show all ${figure(rows.length)} rows`);
  const lacks = (row, key) => row[key] === null || row[key] === undefined;
  const shown = columns.filter(([, key]) => rows.some((row) => !lacks(row, key) && row[key] !== ""));

  function cell([heading, key, format, linked], row) {
    const node = format
      ? el("td", {}, lacks(row, key) ? (row.instead?.[key] ?? "–") : format(row[key], row))
      : el("td", { className: "text", title: row[key] ?? "" }, linked ? linked(row) : row[key]);
    node.dataset.heading = heading;
    return node;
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
      rows.sort((a, b) => (lacks(a, key) || lacks(b, key) ? lacks(a, key) - lacks(b, key) : order(a[key], b[key])));
      fill();
    });
    return head;
  });
  more.addEventListener("click", () => {
    more.hidden = true;
    fill();
    Object.assign(body.children[firstRows], { tabIndex: -1 }).focus();
  });
  fill();
  const table = el("table", { className: "sortable" }, el("thead", {}, el("tr", {}, heads)), body);
  return card(el("div", { className: "sheet" }, table), more);
}

function tableSection(id, title, note, columns, rows) {
  if (rows.length) section(id, title, note, sortableTable(columns, rows));
}
