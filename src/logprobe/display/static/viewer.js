// Ties the parts to one state: which tokens are shown, how they are coloured, and which cell has the attention.

const HOVER_PATIENCE_MS = 300; // the pointer may cross other cells on its way to a pinned tooltip

class Viewer {
  constructor(options) {
    Object.assign(this, { options, result: null, views: [], attention: null, busy: false, live: null });
    Object.assign(this, { picked: new Set(options.picked), all: options.all ?? false, tour: null });
    this.table = new TokenTable((token) => this.goToToken(token));
    this.look = this.look.bind(this);
    this.shows = (i) => this.all || this.picked.has(i) || this.result.selected(i, this.probability);
    [$("probability").min, $("probability").max] = options.mask_probability_range;
    $("probability").value = options.mask_probability;
    $("safe").checked = options.palette === "colorblind";
    this.listen();
  }

  get probability() {
    const { settings } = this.result?.data ?? {};
    return this.live || this.result?.tokens.order ? Number($("probability").value) : (settings?.mask_probability ?? 1);
  }

  /** The probabilities that stand side by side, or none. */
  get compared() {
    if (!$("compare").checked || !this.result?.tokens.order) return [];
    const numbers = $("compared").value.split(/[\s,;]+/).map(Number);
    return numbers.filter((p) => p > 0 && p <= (this.live ? 1 : Number($("probability").max))).slice(0, 4);
  }

  get differing() {
    return $("metric").value === "difference";
  }

  /** What the curve shows for a cell, in bits, or null. */
  height(cell, shows) {
    return this.differing ? this.result.difference(cell) : (this.result.measure(cell, shows)?.bits ?? null);
  }

  get stops() {
    if (this.differing) return DIVERGING;
    return this.options.palettes[$("safe").checked ? "colorblind" : "classic"];
  }

  look(cell, shows) {
    if (this.differing) {
      const difference = this.result.difference(cell);
      return difference === null ? rgb(this.options.gray) : blend(this.stops, 0.5 + difference / this.result.reach / 2);
    }
    const measured = this.result.measure(cell, shows);
    if (measured) return blend(this.stops, METRICS[$("metric").value].place(measured));
    return this.isPending(cell, shows) ? null : rgb(this.options.gray);
  }

  isPending(cell, shows) {
    for (let i = cell.first; i < cell.stop; i++) if (!shows(i)) return false;
    return this.busy;
  }

  show(result) {
    this.result = result;
    $("result").hidden = !result;
    $("downloads").hidden = !result;
    if (!result) return this.attend(null);
    $("masking").hidden = !result.tokens.order;
    for (const [metric, column] of [["rank", "rank"], ["entropy", "entropy_bits"]]) {
      $("metric").querySelector(`[value=${metric}]`).disabled = !result.tokens[column];
    }
    this.offer(result.data.versus ?? []);
  }

  /** Offer other models' scores for the difference view, and turn to it if there are any. */
  offer(versus) {
    this.result.data.versus = versus;
    $("rival").replaceChildren(...versus.map((rival) => new Option(rival.model)));
    $("rival").hidden = versus.length < 2;
    $("metric").querySelector("[value=difference]").hidden = !versus.length;
    if (versus.length || this.differing) $("metric").value = versus.length ? "difference" : "surprisal";
    this.layOut();
  }

  /** Build the text anew: for another result, another unit, or other panels. */
  layOut() {
    const { result, compared } = this;
    result.compareWith(result.data.versus[$("rival").selectedIndex]);
    $("unit").disabled = this.differing;
    if (this.differing) $("unit").value = "word";
    const cells = result.cells($("unit").value);
    const scrolled = $("text").scrollTop;
    this.attend(null);
    this.views.forEach((view) => view.close());
    $("compared").hidden = !$("compare").checked;
    $("text").hidden = compared.length > 0;
    $("text").classList.remove("stale");
    $("panels").hidden = !compared.length;
    const panel = () => element("div", {}, element("h2"), element("p", { className: "muted" }), element("div", { className: "reading", tabIndex: 0 }));
    $("panels").replaceChildren(...compared.map(panel));
    this.views = compared.map(
      (p, i) => new TextView($("panels").children[i].lastChild, result, cells, (token) => result.selected(token, p), this.look),
    );
    if (compared.length) $("text").replaceChildren();
    else this.views = [new TextView($("text"), result, cells, this.shows, this.look)];
    $("text").scrollTop = scrolled;
    this.refresh();
  }

  /** Redraw what depends on scores or colours. */
  refresh() {
    const { result, shows, probability } = this;
    $("probability-value").value = probability.toFixed(2);
    if (!result) return;
    const { select } = result.data.settings;
    const chosen = { content: "Rare words were chosen first", adaptive: "Hard places were chosen first" }[select];
    const byHand = [...this.picked].some((i) => !result.selected(i, probability));
    const uneven = chosen ?? (byHand ? "Some tokens were picked by hand" : null);
    drawSummary(result, shows, { probability, uneven, busy: this.busy });
    const hasGray = result.masked || (!this.busy && result.pooled(shows).n < result.size);
    const differences = { title: "Bits with the other model", ticks: [`${result.reach} fewer`, "same", `${result.reach} more`] };
    drawLegend(METRICS[$("metric").value] ?? differences, this.stops, hasGray && rgb(this.options.gray));
    this.views.forEach((view) => view.repaint());
    this.compared.forEach((p, i) => {
      const { n, perplexity } = result.pooled(this.views[i].shows);
      const [title, line] = $("panels").children[i].children;
      title.textContent = maskingLine(p, n, result.size);
      line.textContent = `Pseudo-perplexity ${number(perplexity)}${chosen && n < result.size ? ", not representative" : ""}`;
    });
    const last = this.views.at(-1);
    this.bits = last.cells.map((cell) => this.height(cell, last.shows));
    this.tour = null;
    this.table.show(result, shows, this.look);
    this.attend(this.attention);
  }

  /** Mark a cell in the text and on the curve, and explain it. `attention` is {view, index, pinned}, or null. */
  attend(attention) {
    clearTimeout(this.hoverTimer);
    this.attention?.view.spans.get(this.attention.index)?.classList.remove("current");
    this.attention = attention;
    $("tooltip").hidden = !attention;
    if (this.result && this.bits) drawCurve($("curve"), this.bits, this.stops, attention?.index ?? null, this.differing ? this.result.reach : null);
    if (!attention) return;
    const { view, index, pinned } = attention;
    const cell = view.cells[index];
    const choose = this.live && ((label) => this.live.replace(cell, label));
    const pending = this.isPending(cell, view.shows);
    const analyze = this.live && view.shows === this.shows;
    $("tooltip").replaceChildren(...describe(view, index, { pending, pinned, choose, analyze }));
    $("tooltip").classList.toggle("pinned", pinned);
    view.span(index).classList.add("current");
    placeTooltip(view.span(index));
  }

  goTo(view, index) {
    if (index < 0 || index >= view.cells.length) return;
    this.cursor = index;
    view.container.focus({ preventScroll: true });
    view.span(index).scrollIntoView({ block: "nearest" });
    this.attend({ view, index, pinned: true });
  }

  goToToken(token) {
    const view = this.views.at(-1);
    this.goTo(view, firstWhere(view.cells.length, (i) => view.cells[i].stop > token));
  }

  /** Step through the cells from the most surprising, or the most disputed, to the least. */
  goToSurprise(view, step) {
    if (this.tour?.view !== view) {
      const bits = view.cells.map((cell) => this.height(cell, view.shows));
      const order = [...bits.keys()].filter((i) => bits[i] !== null).sort((i, j) => Math.abs(bits[j]) - Math.abs(bits[i]));
      this.tour = { view, order, at: -1 };
    }
    const { order } = this.tour;
    this.tour.at = (this.tour.at + step + order.length) % order.length;
    if (order.length) this.goTo(view, order[this.tour.at]);
  }

  activate(view, index) {
    this.goTo(view, index);
    const cell = view.cells[index];
    if (!this.live || !this.result.masked || view.shows !== this.shows || this.result.measure(cell, this.shows)) return;
    for (let i = cell.first; i < cell.stop; i++) this.picked.add(i);
    this.live.request();
  }

  onKey(event) {
    if (event.key === "Escape") return this.attend(null);
    if (!this.result || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("textarea, select, input:not([type=checkbox])")) return;
    const focused = this.views.find((view) => view.container === event.target);
    const view = focused ?? this.views.at(-1);
    const index = Math.min(this.cursor ?? -1, view.cells.length - 1);
    const anywhere = {
      n: () => this.goToSurprise(view, 1),
      N: () => this.goToSurprise(view, 1),
      p: () => this.goToSurprise(view, -1),
      ArrowRight: () => this.goTo(view, index + 1),
      ArrowLeft: () => this.goTo(view, Math.max(0, index - 1)),
    };
    const inText = {
      ArrowDown: () => this.goTo(view, view.onOtherLine(index, 1)),
      ArrowUp: () => this.goTo(view, view.onOtherLine(index, -1)),
      Home: () => this.goTo(view, 0),
      End: () => this.goTo(view, view.cells.length - 1),
      Enter: () => this.activate(view, index),
    };
    const alternative = /^[1-9]$/.test(event.key) && $("tooltip").querySelectorAll(".alternative")[event.key - 1];
    const action = anywhere[event.key] ?? (focused && index >= 0 ? inText[event.key] : null);
    if (action) action();
    else if (alternative && this.attention) alternative.click();
    else return;
    event.preventDefault();
  }

  cellAt(event) {
    const span = event.target.closest?.(".token");
    const view = span && this.views.find((each) => each.container.contains(span));
    return view ? { view, index: Number(span.dataset.cell), pinned: false } : null;
  }

  onHover(event) {
    const found = this.cellAt(event);
    clearTimeout(this.hoverTimer);
    if (event.target === $("curve") || (found && found.view === this.attention?.view && found.index === this.attention.index)) return;
    if (!this.attention?.pinned) return (found || this.attention) && this.attend(found);
    if (found) this.hoverTimer = setTimeout(() => this.attend(found), HOVER_PATIENCE_MS);
  }

  /** The tooltip follows its cell, and leaves when the cell has scrolled out of sight. */
  onScroll() {
    if (!this.attention) return;
    const { view, index } = this.attention;
    const [cell, frame] = [view.span(index), view.container].map((node) => node.getBoundingClientRect());
    if (cell.bottom < frame.top || cell.top > frame.bottom) this.attend(null);
    else placeTooltip(view.span(index));
  }

  listen() {
    document.addEventListener("keydown", (event) => this.onKey(event));
    document.addEventListener("mousemove", (event) => this.onHover(event));
    document.addEventListener("scroll", () => this.onScroll(), { capture: true, passive: true });
    document.addEventListener("click", (event) => {
      const found = this.cellAt(event);
      if (found && getSelection().isCollapsed) this.activate(found.view, found.index);
      else if (!event.target.closest("#tooltip, #curve, tr")) this.attend(null);
    });
    document.addEventListener("focusin", ({ target }) => {
      if ($("tooltip").contains(target)) return;
      const view = this.views.find((each) => each.container === target);
      if (!view) this.attend(null);
      else if (!this.attention && target.matches(":focus-visible")) this.goTo(view, Math.min(this.cursor ?? 0, view.cells.length - 1));
    });
    $("curve").onmousemove = (event) => {
      const [view, index] = [this.views.at(-1), cellOnCurve($("curve"), this.bits, event)];
      if (!view.cells.length || index === this.attention?.index) return;
      const [cell, frame] = [view.span(index), view.container].map((node) => node.getBoundingClientRect());
      if (cell.top < frame.top || cell.bottom > frame.bottom) view.container.scrollTop += cell.top - frame.top - frame.height / 3;
      this.attend({ view, index, pinned: false });
    };
    $("curve").onclick = (event) => this.goTo(this.views.at(-1), cellOnCurve($("curve"), this.bits, event));
    addEventListener("resize", () => this.attend(this.attention));
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.refresh();

    $("safe").onchange = () => this.refresh();
    $("metric").onchange = $("rival").onchange = $("unit").onchange = () => this.layOut();
    $("compare").onchange = $("compared").onchange = () => {
      this.layOut();
      this.live?.request();
    };
    $("probability").oninput = () => {
      this.all = false;
      this.live?.requestSoon();
      this.refresh();
    };
    $("download-csv").onclick = () => {
      const csv = tokensCsv(this.result, this.shows, this.options.baseline_perplexity, $("guard").checked);
      download("tokens.csv", "text/csv", csv);
    };
    $("download-html").onclick = () => download("scores.html", "text/html", standalonePage(this.result.data, this.snapshot()));
  }

  /** The options under which a saved page opens as this one looks now. Its slider ends where its scores do. */
  snapshot() {
    const { palettes, gray, baseline_perplexity, mask_probability_range: range } = this.options;
    const most = !this.live ? range[1] : this.all ? 1 : Math.max(this.probability, ...this.compared);
    return {
      ...{ palettes, gray, baseline_perplexity, picked: [...this.picked], all: this.all },
      palette: $("safe").checked ? "colorblind" : "classic",
      mask_probability: this.probability,
      mask_probability_range: [range[0], most],
    };
  }
}
