// Ties the parts to one state: which tokens are shown, how they are coloured, and which cell has the attention.

const HOVER_PATIENCE_MS = 300; // the pointer may cross other cells, or none, on its way to the tooltip
const HOVER_REST_MS = 90;
const KEPT_CONTROLS = ["metric", "unit", "rival", "safe", "compare", "compared"]; // in a saved page's state
const MOST_PANELS = 4;

class Viewer {
  constructor(options) {
    Object.assign(this, { options, result: null, views: [], panels: [], attention: null, busy: false, stale: false, live: null });
    Object.assign(this, { picked: new Set(options.picked), all: options.all ?? false, tour: null });
    this.table = new TokenTable((token) => this.goToToken(token));
    this.look = this.look.bind(this);
    this.shows = (i) => (!this.panels.length && (this.all || this.picked.has(i))) || this.result.selected(i, this.share);
    [$("probability").min, $("probability").max] = options.mask_probability_range;
    $("probability").value = options.mask_probability;
    $("safe").checked = options.palette === "colorblind";
    this.listen();
  }

  /** The share of tokens that the figures are of. Side by side it is the last panel's, so that the two agree. */
  get probability() {
    if (this.live || this.result?.tokens.order) return this.panels.at(-1) ?? Number($("probability").value);
    return this.result?.data.settings.mask_probability ?? 1;
  }

  /** The probabilities that were typed to stand side by side, in rising order: none if they are off or not valid. */
  get compared() {
    if (!$("compare").checked || $("compare").disabled) return [];
    const typed = $("compared").value.replace(/\s+%/g, "%").split(/[\s,;]+/).filter(Boolean);
    const percents = typed.map((each) => (each.endsWith("%") ? Number(each.slice(0, -1)) : Number((100 * each).toFixed(9))));
    const isValid = (percent) => Number.isInteger(percent) && percent > 0 && percent / 100 <= this.mostShare;
    if (percents.length > MOST_PANELS || !percents.every(isValid)) return [];
    return percents.sort((a, b) => a - b).map((percent) => percent / 100);
  }

  get mostShare() {
    return this.live ? 1 : Number($("probability").max);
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
      if (!this.result.rival && this.busy) return null;
      return difference === null ? this.options.gray : blend(this.stops, 0.5 + difference / this.result.reach / 2);
    }
    const measured = this.result.measure(cell, shows);
    if (measured) return blend(this.stops, METRICS[$("metric").value].place(measured));
    return this.isPending(cell, shows) ? null : this.options.gray;
  }

  isPending(cell, shows) {
    for (let i = cell.first; i < cell.stop; i++) if (!shows(i)) return false;
    return this.busy;
  }

  /** `anew` is for another text, which is read from its beginning. */
  show(result, { anew = false } = {}) {
    Object.assign(this, { result, stale: false });
    $("result").hidden = $("downloads").hidden = !result;
    if (!result) return this.attend(null);
    showMedia($("media"), this.live ? [] : result.data.media.shown); // a live page has it in the editor
    $("masking").hidden = !result.tokens.order;
    for (const [metric, column] of [["rank", "rank"], ["entropy", "entropy_bits"]]) {
      $("metric").querySelector(`[value=${metric}]`).disabled = !result.tokens[column];
    }
    if ($("metric").selectedOptions[0].matches(":disabled, [hidden]")) $("metric").value = "surprisal";
    this.layOut();
    if (!anew) return;
    const [view] = this.views;
    this.cursor = undefined;
    view.container.scrollTop = view.cells.length ? view.span(0).offsetTop - view.container.clientHeight / 2 : 0;
  }

  /** Name the models that the first is compared with, and turn to the difference view if there are any. */
  offerRivals(names) {
    $("rival").replaceChildren(...names.map((name) => new Option(name, name)));
    $("rival").hidden = names.length < 2;
    $("compare").disabled = names.length > 0;
    $("metric").querySelector("[value=difference]").hidden = !names.length;
    if (names.length || this.differing) $("metric").value = names.length ? "difference" : "surprisal";
  }

  /** Build the text anew: for another result, another unit, or other panels. */
  layOut() {
    const { result } = this;
    if (!result) return;
    const compared = (this.panels = result.tokens.order ? this.compared : []);
    this.share = this.probability;
    result.compareWith(result.data.versus[$("rival").selectedIndex]);
    $("unit").disabled = this.differing;
    if (this.differing) $("unit").value = "word";
    const cells = result.cells($("unit").value);
    const scrolled = $("text").scrollTop;
    this.attend(null);
    this.views.forEach((view) => view.close());
    $("compared").hidden = !$("compare").checked || $("compare").disabled;
    $("compared-help").hidden = $("compared").hidden || compared.length > 0;
    $("compared-help").textContent = `Give up to ${MOST_PANELS} shares from 0.01 to ${this.mostShare}, such as 0.1, 0.15 or 10%, 15%.`;
    $("probability").disabled = compared.length > 0;
    $("text").hidden = compared.length > 0;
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
    this.share = probability; // `shows` is asked of every token, and reading a control is slow
    $("result").classList.toggle("stale", this.stale);
    $("download-html").disabled = $("download-csv").disabled = this.stale;
    const { select } = result.data.settings;
    const chosen = { content: "Rare words were chosen first", adaptive: "Hard places were chosen first" }[select];
    const byHand = !this.panels.length && [...this.picked].some((i) => !result.selected(i, probability));
    const uneven = chosen ?? (byHand ? "Some tokens were picked by hand" : null);
    drawSummary(result, shows, { probability, uneven, busy: this.busy, stale: this.stale, comparing: $("rival").length > 0, unit: $("unit").value });
    const hasGray = result.masked || (!this.busy && (result.pooled(shows).n < result.size || (this.differing && !result.rival)));
    const differences = { title: `Bits with ${$("rival").value}`, ticks: [`${result.reach} fewer`, "same", `${result.reach} more`] };
    drawLegend(METRICS[$("metric").value] ?? differences, this.stops, hasGray && this.options.gray);
    this.views.forEach((view) => view.repaint());
    this.panels.forEach((p, i) => {
      const { n, of, perplexity } = result.pooled(this.views[i].shows);
      const [title, line] = $("panels").children[i].children;
      title.textContent = maskingLine(p, n, result.size);
      const remarks = [of && `partial: ${count(n)} of ${count(of)} tokens`, chosen && n < result.size && "not representative"];
      line.textContent = [`Pseudo-perplexity ${number(perplexity)}`, ...remarks.filter(Boolean)].join(", ");
    });
    const last = this.views.at(-1);
    if (result.data.settings.chat) last.labelTurns((cells) => turnFigure(result, cells, last.shows));
    this.bits = last.cells.map((cell) => this.height(cell, last.shows));
    this.tour = null;
    this.table.show(result, $("unit").value, shows, this.look);
    this.attend(this.attention, { keepTimer: true });
  }

  /** Mark a cell in the text and on the curve, and explain it. `attention` is {view, index, pinned}, or null. */
  attend(attention, { keepTimer = false } = {}) {
    if (!keepTimer) clearTimeout(this.hoverTimer);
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
    $("tooltip").replaceChildren(...describe(view, index, { pending, choose, analyze }));
    $("tooltip").classList.toggle("reachable", pinned || Boolean($("tooltip").querySelector(".alternative:enabled")));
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
    this.tour.at = (Math.max(this.tour.at + step, -1) + order.length) % order.length;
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
    if (event.target.closest(".listing, .chart, .aligned") && event.key.startsWith("Arrow")) return;
    const focused = this.views.find((view) => view.container === event.target);
    const view = focused ?? this.views.at(-1);
    const index = Math.min(this.cursor ?? -1, view.cells.length - 1);
    const anywhere = {
      n: () => this.goToSurprise(view, 1),
      N: () => this.goToSurprise(view, 1),
      p: () => this.goToSurprise(view, -1),
      P: () => this.goToSurprise(view, -1),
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
    if (!this.attention || !$("tooltip").classList.contains("reachable")) return (found || this.attention) && this.attend(found);
    if ($("tooltip").contains(event.target) || (this.attention.pinned && !found)) return;
    this.hoverTimer = setTimeout(() => this.attend(found), found && !this.attention.pinned ? HOVER_REST_MS : HOVER_PATIENCE_MS);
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
      else if (!event.target.closest("#tooltip, #curve, #landmarks, tr")) this.attend(null);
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
  }

  /** Let the state decide how a saved page's text looks. */
  follow() {
    for (const id of KEPT_CONTROLS) state.bind(id, Object.assign($(id), { onchange: null }), "change");
    state.bind("probability", $("probability"));
    state.watch(["probability"], () => this.refresh());
    state.watch(KEPT_CONTROLS, () => {
      if (this.differing && !$("rival").length) $("metric").value = "surprisal";
      this.layOut();
    });
  }

  /** Go to the token at an offset in the text, if the state names one. */
  goToPlace() {
    const { start } = this.result.tokens;
    if (state.get("texts.at")) this.goToToken(firstWhere(start.length, (i) => start[i] >= Number(state.get("texts.at"))));
  }

  /** The state in which a saved page opens as this live one looks now. A rival's name may be a path, and stays out. */
  get controls() {
    return Object.fromEntries(["metric", "unit", "compare", "compared"].map((id) => [id, controlValue($(id))]));
  }

  /** The options under which a saved page opens as this one looks now. Its slider ends where its scores do. */
  snapshot() {
    const { palettes, gray, baseline_perplexity, mask_probability_range: range } = this.options;
    const most = !this.live ? range[1] : this.all && !this.panels.length ? 1 : this.probability;
    return {
      ...{ palettes, gray, baseline_perplexity, picked: [...this.picked], all: this.all },
      palette: $("safe").checked ? "colorblind" : "classic",
      mask_probability: this.probability,
      mask_probability_range: [Math.min(range[0], most), most],
    };
  }
}
