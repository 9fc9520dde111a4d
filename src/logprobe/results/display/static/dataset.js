// The table of texts: sorted, filtered and searched here, and filled as it is scrolled.

const ROWS_AT_ONCE = 60;
const COMPARISONS = { ">=": (a, b) => a >= b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, "<": (a, b) => a < b, "=": (a, b) => a === b };

class DataSet {
  constructor(source, viewer) {
    Object.assign(this, { source, viewer, ...source.data.listing, loaded: new Map(), sorting: null, chosen: null });
    this.filters = new Map(this.columns.map((column) => [column, this.filterFor(column)]));
    const headings = this.columns.map((column) => sortingHeading(column.name, !column.numeric, () => this.sortBy(column)));
    const filters = [...this.filters.values()].map((filter) => element("td", {}, filter));
    $("texts").tHead.append(element("tr", {}, ...headings), element("tr", {}, ...filters));
    const measures = this.columns.filter(({ name, numeric }) => numeric && !["row", "text_id"].includes(name));
    $("measure").append(...measures.map(({ name }) => new Option(name)));
    $("landmarks").append(...this.landmarks.map((landmark) => this.buttonFor(landmark)));
    $("search").oninput = $("measure").onchange = () => this.update();
    $("clear").onclick = () => {
      for (const input of [$("search"), ...this.filters.values()]) input.value = "";
      this.update();
    };
    $("listing").onscroll = ({ target }) => target.scrollTop + 3 * target.clientHeight > target.scrollHeight && this.fill();
    $("dataset").hidden = $("place").hidden = false;
    drawOverview(source.data);
  }

  filterFor({ name, numeric, choices }) {
    const properties = { ariaLabel: `Filter ${name}`, oninput: () => this.update() };
    const filter = choices
      ? element("select", properties, new Option("all", ""), ...choices.map((choice) => new Option(choice, choice)))
      : element("input", { ...properties, size: 1, placeholder: numeric ? ">0 <9" : "contains" });
    filter.setAttribute("autocomplete", "off");
    return filter;
  }

  buttonFor({ title, text_id: id, row, word, word_index: index }) {
    const what = word === undefined ? "" : `“${excerpt(word, 24)}”, `;
    return element("button", { onclick: () => this.open(id, index) }, `${title}: `, element("bdi", {}, what), `row ${count(row)}`);
  }

  /** A whole column, with null where it has no value. */
  async values(column) {
    if (!this.loaded.has(column)) {
      const cells = await this.source.column(column.name);
      const read = (cell) => (cell === null || String(cell).trim() === "" ? null : cell);
      this.loaded.set(column, cells.map(read).map((cell) => (column.numeric && cell !== null ? nullable(Number(cell)) : cell)));
    }
    return this.loaded.get(column);
  }

  sortBy(column) {
    const first = column.numeric && column.name !== "row" ? -1 : 1;
    this.sorting = { column, direction: this.sorting?.column === column ? -this.sorting.direction : first };
    markSorted($("texts"), this.columns.indexOf(column), this.sorting.direction);
    this.update();
  }

  /** The texts that pass the filters and the search, in order. */
  async matching() {
    let ids = Array.from({ length: this.size }, (_, id) => id);
    for (const [column, { value: typed }] of this.filters) {
      if (!typed.trim()) continue;
      const [passes, values] = [conditionOf(column, typed), await this.values(column)];
      ids = ids.filter((id) => values[id] !== null && passes(values[id]));
    }
    if ($("search").value.trim()) {
      const passes = conditionOf({}, $("search").value);
      const searched = await Promise.all(this.columns.filter(({ own, numeric }) => own || !numeric).map((column) => this.values(column)));
      ids = ids.filter((id) => searched.some((values) => values[id] !== null && passes(values[id])));
    }
    return this.sorting ? sortedBy(ids, await this.values(this.sorting.column), this.sorting.direction) : ids;
  }

  async update() {
    const turn = (this.turn = Symbol());
    const isLatest = () => turn === this.turn;
    const ids = await this.matching().catch((error) => (isLatest() && showError(error.message), null));
    if (!isLatest()) return;
    if (ids) showError(null);
    this.listed = { ids: ids ?? [], shown: 0, loading: false };
    $("texts").tBodies[0].replaceChildren();
    $("listing").scrollTop = 0;
    $("clear").hidden = ids?.length === this.size;
    $("listed").textContent = ($("clear").hidden ? "" : `${count(this.listed.ids.length)} of `) + plural(this.size, "text");
    await this.fill();
    const column = this.columns.find(({ name }) => name === $("measure").value);
    const values = await this.values(column);
    if (!isLatest()) return;
    drawHistogram(this.listed.ids.map((id) => values[id]), (condition) => {
      this.filters.get(column).value = condition;
      this.update();
    });
  }

  async fill() {
    const { listed } = this;
    const ids = listed.ids.slice(listed.shown, listed.shown + ROWS_AT_ONCE);
    if (listed.loading || !ids.length) return;
    listed.loading = true;
    try {
      const rows = await this.source.rows(ids);
      if (listed === this.listed) $("texts").tBodies[0].append(...rows.map((cells, i) => this.row(ids[i], cells)));
      listed.shown += ids.length;
    } finally {
      listed.loading = false;
    }
  }

  row(id, cells) {
    const cell = (value, i) => {
      const { name, numeric } = this.columns[i];
      return element("td", { className: name === "text" ? "words lead" : numeric ? "" : "words" }, element("bdi", {}, this.format(value, i)));
    };
    const onkeydown = (event) => event.key === "Enter" && this.open(id);
    const row = element("tr", { tabIndex: 0, onclick: () => this.open(id), onkeydown }, ...cells.map(cell));
    row.dataset.id = id;
    row.classList.toggle("chosen", id === this.chosen);
    return row;
  }

  format(value, i) {
    const { own, numeric, name } = this.columns[i];
    if (value === null) return "–";
    return numeric && !own ? figure(value) : excerpt(String(value), name === "text" ? 120 : 40);
  }

  /** Show a text in colour, and perhaps one of its words. */
  async open(id, word, { quietly = false } = {}) {
    this.chosen = id;
    const fetched = await Promise.all([this.source.text(id), this.source.rows([id])]).catch((error) => showError(error.message));
    if (!fetched || id !== this.chosen) return;
    const [data, [cells]] = fetched;
    for (const row of $("texts").tBodies[0].rows) row.classList.toggle("chosen", Number(row.dataset.id) === id);
    const names = this.columns.flatMap(({ name, own }, i) => (own || name === "column" ? [`${name}: ${this.format(cells[i], i)}`] : []));
    $("place").replaceChildren(`Row ${count(cells[0])}`, ...names.slice(0, 6).map((name) => element("bdi", {}, name)));
    if (word !== undefined) $("unit").value = "word";
    this.viewer.show(new Result(data), { anew: true });
    if (!quietly) $("reader").scrollIntoView({ block: "nearest" });
    const first = data.tokens.word.indexOf(word);
    if (first >= 0) this.viewer.goToToken(first);
  }
}

/** A test of a cell, from what was typed or chosen in its column's filter. */
function conditionOf({ name, numeric, choices }, typed) {
  if (choices) return (cell) => String(cell) === typed;
  const folded = (text) => String(text).normalize().toLowerCase();
  const sought = folded(typed.trim());
  if (!numeric) return (cell) => folded(cell).includes(sought);
  const tests = sought.replace(/([<>=])\s+/g, "$1").split(/\s+/).map((part) => {
    const [, sign = "=", limit] = part.replace("−", "-").match(/^([<>]=?|=)?(.*)$/);
    if (!limit || Number.isNaN(Number(limit))) throw new Error(`Filter ${name} with a number or with limits, such as 3, >100 or >=0.5 <2.`);
    return (cell) => COMPARISONS[sign](cell, Number(limit));
  });
  return (cell) => tests.every((test) => test(cell));
}
