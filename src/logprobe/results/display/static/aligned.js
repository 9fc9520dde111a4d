// The versions of an item, one above the other, with each region or word in a column.

/** Under a cell are its bits, and how many more those are than the first version's. */
PARTS.aligned = ({ heads, rows, marked }) => {
  const figures = (bits, first) => {
    const change = bits === null || (first ?? null) === null ? 0 : Number((bits - first).toFixed(1));
    return element("small", { className: "muted" }, number(bits, 1), change ? element("b", {}, ` ${signed(change, 4)}`) : null);
  };
  const cell = (content, first, i) => {
    const made = element("td", { className: i === marked ? "marked" : "" });
    if (!content?.[0]) return made;
    const [text, bits] = content;
    const words = element("bdi", { className: "token" }, text);
    words.dataset.bits = bits === null ? "" : bits / text.trim().split(/\s+/).length; // the scale is that of one word
    made.append(paintBits(words), figures(bits, first?.[1]));
    return made;
  };
  const line = ({ label, cells, total }) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, element("bdi", {}, label), element("small", { className: "muted" }, "in all ", figures(total, rows[0].total))),
      ...cells.map((content, i) => cell(content, rows[0].cells[i], i)),
    );
  const head = heads.length ? element("thead", {}, element("tr", {}, element("td"), ...heads.map((name, i) => element("th", { className: i === marked ? "marked" : "" }, name)))) : null;
  const table = element("table", { ariaLabel: "The item's versions" }, head, element("tbody", {}, ...rows.map(line)));
  const frame = element("div", { className: "scroll aligned", tabIndex: 0 }, table);
  requestAnimationFrame(() => {
    const critical = frame.querySelector(".marked");
    if (critical) frame.scrollLeft = critical.offsetLeft + critical.offsetWidth / 2 - frame.clientWidth / 2;
  });
  const key = "Under each cell are its bits, and in bold its difference from the first row. Colours are per word.";
  return element("div", {}, frame, element("small", { className: "muted" }, key));
};
