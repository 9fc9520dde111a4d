// The table of a run's texts, with the figures and the histogram of those that are listed, above the one that is open.

class DataSet {
  constructor(source, viewer) {
    const { size, columns, landmarks, totals } = source.data.listing;
    const onChoose = (id) => this.choose(id);
    const onList = () => this.refresh();
    const needs = (ids) => [...new Set([$("measure").value, ...(ids.length < size ? Object.values(totals).flat() : [])])];
    const listing = new Listing(source, { name: "texts", noun: "text", size, columns, onChoose, onList, needs, isFiltered: true });
    Object.assign(this, { source, viewer, listing, columns });
    const nodes = { search: listing.search, listed: listing.status, clear: listing.clear, texts: listing.table, listing: listing.frame };
    for (const [id, node] of Object.entries(nodes)) node.id = id;
    $("histogram").before(listing.bar, listing.problem);
    $("histogram").after(listing.frame);
    const measures = columns.filter(({ name, numeric }) => numeric && !["row", "text_id"].includes(name));
    $("measure").append(...measures.map(({ name }) => new Option(name, name)));
    $("measure").value = measures.find(({ own }) => !own).name;
    state.bind("histogram", $("measure"));
    $("landmarks").append(...landmarks.map((landmark) => this.buttonFor(landmark)));
    listing.bar.parentNode.dataset.name = "texts:";
    $("dataset").hidden = $("place").hidden = false;
    drawOverview(source.data);
  }

  async start() {
    await this.listing.start();
    state.watch(["histogram"], () => this.drawHistogram());
    await state.watch(["texts.open", "texts.at"], () => this.open().then(() => this.viewer.goToPlace()));
  }

  buttonFor({ title, text_id: id, row, word, word_index: index }) {
    const what = word === undefined ? "" : `“${excerpt(word, 24)}”, `;
    return element("button", { onclick: () => this.choose(id, index) }, `${title}: `, element("bdi", {}, what), `row ${count(row)}`);
  }

  async refresh() {
    const { ids, size, loaded } = this.listing;
    const { data } = this.source;
    const sum = (names) => ids.reduce((total, id) => total + names.reduce((product, name) => product * loaded.get(name)[id], 1), 0);
    const sums = ids.length < size && Object.fromEntries(Object.entries(data.listing.totals).map(([key, names]) => [key, sum(names)]));
    showError(null);
    drawOverview(data, sums && { ...sums, n_texts: ids.length });
    await Promise.all([this.drawHistogram(), this.open()]);
  }

  async drawHistogram() {
    const { ids } = this.listing;
    const column = this.columns.find(({ name }) => name === $("measure").value);
    const values = await this.listing.values(column.name);
    if (ids !== this.listing.ids) return;
    const onPick = (condition) => state.set({ [`texts:${column.name}`]: condition, "texts.open": null }, { step: true });
    drawHistogram(ids.map((id) => values[id]), onPick, (value) => printed(value, column));
  }

  /** Open a text, and go to it, or to one of its words. */
  async choose(id, word) {
    state.set({ "texts.open": id, "texts.at": null, ...(word !== undefined && { unit: "word" }) }, { step: true });
    await this.open();
    $("reader").scrollIntoView({ block: "nearest" });
    const first = this.viewer.result.tokens.word.indexOf(word);
    if (first >= 0) this.viewer.goToToken(first);
  }

  /** Show the chosen text in colour, unless it is shown or on its way. */
  open() {
    const { chosen = this.opening?.chosen ?? 0, sought } = this.listing;
    const key = `${chosen} ${sought}`;
    if (key === this.opening?.key) return this.opening.shown;
    const opening = (this.opening = { key, chosen });
    opening.shown = Promise.all([this.source.text(chosen), this.source.rows([chosen])]).then(
      ([data, [cells]]) => opening === this.opening && this.show(chosen, { ...data, sought }, cells),
      (error) => {
        this.opening = null;
        throw error;
      },
    );
    return opening.shown;
  }

  show(id, data, cells) {
    const names = this.columns.flatMap((column, i) => ((column.own && !column.prose) || column.name === "column" ? [`${column.name}: ${printed(cells[i], column)}`] : []));
    const link = element("a", {}, `Row ${count(cells[0])}`);
    if (location.protocol !== "about:") Object.assign(link, { href: `#texts.open=${id}`, title: "A link to this text" }); // a notebook has no address
    $("place").replaceChildren(link, ...names.slice(0, 6).map((name) => element("bdi", {}, name)));
    this.viewer.show(new Result(data), { anew: true });
  }
}
