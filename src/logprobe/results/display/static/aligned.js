// The versions of an item, one above the other, with each region or word in a column.

/** Under a cell are its bits, and how many more those are than the first version's. */
PARTS.aligned = ({ heads, rows }) => {
  const hasContexts = rows.some(({ context }) => context);
  const marking = (i) => ({ className: heads[i]?.[1] ? "marked" : "" });
  const figures = (bits, first, before = "") => {
    const change = bits === null || (first ?? null) === null || bits >= HUGE ? 0 : Number((bits - first).toFixed(1));
    const difference = change ? element("b", {}, ` ${change > 0 ? "+" : "−"}${number(Math.abs(change), 1)}`) : null;
    return element("small", { className: "muted" }, before, number(bits >= HUGE ? Infinity : bits, 1), difference);
  };
  const cell = (content, i) => {
    const made = element("td", marking(i));
    if (!content?.[0]) return made;
    const [text, bits] = content;
    const words = element("bdi", { className: "token" }, text);
    words.dataset.bits = bits === null ? "" : bits / text.trim().split(/\s+/).length; // the scale is that of one word
    made.append(paintBits(words), figures(bits, rows[0].cells[i]?.[1]));
    return made;
  };
  const line = ({ label, context, cells, total }) => {
    const name = element("th", { scope: "row" }, element("bdi", {}, label), figures(total, rows[0].total, "in all "));
    return element("tr", {}, name, hasContexts ? element("td", { className: "context" }, element("bdi", {}, context)) : null, ...cells.map(cell));
  };
  const names = heads.map(([name], i) => element("th", marking(i), name));
  const head = heads.length ? element("thead", {}, element("tr", {}, element("td"), hasContexts ? element("td") : null, ...names)) : null;
  const table = element("table", { ariaLabel: "The item's versions" }, head, element("tbody", {}, ...rows.map(line)));
  const frame = element("div", { className: "scroll aligned", tabIndex: 0 }, table);
  requestAnimationFrame(() => {
    const critical = frame.querySelector(".marked");
    if (critical) frame.scrollLeft = critical.offsetLeft + critical.offsetWidth + 60 - frame.clientWidth;
  });
  const key = "Under each cell are its bits, and in bold their difference from the first row. Its colour is that of its bits per word.";
  return element("div", {}, frame, element("small", { className: "muted" }, key));
};
