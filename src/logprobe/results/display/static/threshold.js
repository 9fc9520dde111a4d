// A corpus's distribution, with two thresholds to drag. The server says what they would drop, and a downloaded page keeps its last answer.

const SLIDER_STEPS = 200;
const DRAGGING_PAUSE_MS = 60;
const NO_BOUND = "none";

class Threshold {
  constructor(part) {
    Object.assign(this, { part, isFrozen: Boolean(part.answer) });
    const menu = (name, options) => state.bind(name, element("select", {}, ...options.map((each) => new Option(...[each, each].flat().slice(0, 2)))));
    const measure = menu("measure", part.measures);
    measure.addEventListener("input", () => state.set({ min: null, max: null }));
    const junk = state.bind("junk", element("input", { type: "checkbox" }));
    const title = "Duplicates, repetition, padding and text that the tokenizer lacks, as logprobe filter removes them when it ranks";
    this.ends = { min: this.endFor("min", "Drop below"), max: this.endFor("max", "Drop above") };
    const { min, max } = this.ends;
    const controls = element("div", { className: "row" }, element("label", {}, "Measure", measure), min.label, max.label, element("label", { title }, junk, "Drop junk too"));
    const [verdict, bars, ticks, sources, samples] = ["parts", "bars", "ticks muted", "parts", "parts"].map((className) => element("div", { className }));
    const [command, status] = [element("code", { id: "command" }), element("p", { className: "muted", role: "status" })];
    const copy = element("button", { onclick: () => this.copy() }, "Copy");
    const fromAll = element("button", { hidden: true, onclick: () => state.set({ source: null }, { step: true }) });
    const by = element("label", {}, "Sources by", menu("by", part.columns));
    const which = menu("samples", [["nearest to the threshold", "nearest"], ["at random", "random"]]);
    Object.assign(this, { verdict, bars, ticks, sources, samples, command, status, fromAll, by });
    verdict.ariaLive = "polite";
    const plot = element("div", { className: "distribution" }, bars, min.shade, max.shade, min.slider, max.slider);
    const key = part.has_colours ? PARTS.legend() : element("span", { className: "muted" }, "A run with --tokens shows texts in colour.");
    this.node = element(
      "div",
      { className: "parts threshold" },
      verdict,
      element("section", { className: "card parts" }, controls, element("div", {}, plot, ticks), status, element("div", { className: "command" }, command, copy)),
      sources,
      element("section", { className: "card parts" }, element("div", { className: "row" }, element("h2", {}, "Samples"), element("label", {}, "Chosen", which), fromAll, element("span", { className: "spacer" }), key), samples),
    );
    this.asking = [measure, junk, by.lastChild, which, fromAll, min.box, min.slider, max.box, max.slider];
    if (this.isFrozen) this.freeze();
    else state.watch(["measure", "by", "min", "max", "junk", "source", "samples"], () => this.askSoon());
  }

  /** A threshold has a slider over the bars, a box to type it in, and a shade over what it drops. */
  endFor(name, words) {
    const slider = element("input", { type: "range", max: SLIDER_STEPS, ariaLabel: `${words}, to drag`, className: name });
    const box = element("input", { inputMode: "decimal", placeholder: "none", autocomplete: "off", id: name });
    slider.oninput = () => this.move(name, this.valueAt(name, Number(slider.value)), true);
    box.onchange = () => {
      const typed = box.value.trim();
      if (Number.isFinite(readNumber(typed))) this.move(name, typed ? readNumber(typed) : null);
      else showError(`A threshold must be a number, such as 1.5, not “${typed}”.`);
    };
    return { slider, box, label: element("label", {}, words, box), shade: element("div", { className: `shade ${name}` }) };
  }

  /** The round number at a slider's step, or null at the end where it drops nothing. */
  valueAt(name, step) {
    if (step === (name === "min" ? 0 : SLIDER_STEPS)) return null;
    const { low, high, is_log: isLog } = this.scale;
    const at = (share) => (isLog ? low * (high / low) ** share : low + (high - low) * share);
    const value = at(step / SLIDER_STEPS);
    const unit = 10 ** Math.floor(Math.log10(at((step + 1) / SLIDER_STEPS) - value));
    return Number((Math.round(value / unit) * unit).toPrecision(12));
  }

  shareOf(value) {
    const { low, high, is_log: isLog } = this.scale;
    const share = isLog ? Math.log(Math.max(value, low) / low) / Math.log(high / low) : (value - low) / (high - low);
    return Math.min(1, Math.max(0, share));
  }

  /** A threshold that is dragged stops at the other. One that is typed past it takes the other away. */
  move(name, value, isDragged = false) {
    const bounds = { ...this.bounds, [name]: value };
    const other = name === "min" ? "max" : "min";
    if (bounds.min !== null && bounds.max !== null && bounds.min > bounds.max) Object.assign(bounds, isDragged ? { [name]: bounds[other] } : { [other]: null });
    this.place(bounds);
    state.set({ min: bounds.min ?? NO_BOUND, max: bounds.max ?? NO_BOUND }, { step: !isDragged });
  }

  place(bounds) {
    this.bounds = bounds;
    for (const [name, { slider, box, shade }] of Object.entries(this.ends)) {
      const value = bounds[name];
      const share = value === null ? Number(name === "max") : this.shareOf(value);
      if (this.valueAt(name, Number(slider.value)) !== value) slider.value = share * SLIDER_STEPS;
      slider.ariaValueText = box.value = value ?? "";
      shade.style.width = `${100 * (name === "min" ? share : 1 - share)}%`;
    }
  }

  /** Until the answer is there, the old figures are dimmed and can't be taken away. */
  askSoon() {
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    this.setStale(true);
    this.status.textContent = state.get("junk") === "true" && !this.knowsJunk ? "Reading every text once, to find the junk…" : "Counting…";
    setTimeout(async () => {
      if (signal.aborted) return;
      const names = ["measure", "by", "min", "max", "junk", "source", "samples"].filter((name) => state.get(name));
      const query = new URLSearchParams([...names.map((name) => [name, state.get(name)]), ["run", this.part.run]]);
      try {
        const answer = await (await ask(`threshold?${query}`, { signal })).json();
        if (signal.aborted) return;
        this.knowsJunk ||= query.get("junk") === "true";
        this.part.answer = { ...answer, command: answer.command_to_share };
        showError(null);
        this.draw(answer);
        this.setStale(false);
      } catch (error) {
        if (signal.aborted) return;
        this.status.textContent = "The figures are those of the last answer.";
        showError(error.message);
      }
    }, DRAGGING_PAUSE_MS);
  }

  setStale(isStale) {
    for (const node of [this.verdict, this.sources, this.samples, this.command.parentNode]) node.classList.toggle("stale", isStale);
    $("download-html").disabled = this.command.nextSibling.disabled = this.node.ariaBusy = isStale;
    if (this.listing) this.listing.download.disabled = isStale;
  }

  freeze() {
    this.draw(this.part.answer);
    for (const control of this.asking) control.disabled = true;
    this.status.textContent = "This is a copy. To move the thresholds, open the run with logprobe view.";
  }

  draw({ verdict, min, max, scale, bars, command, sources, source, samples }) {
    this.scale = scale;
    this.verdict.replaceChildren(...drawParts([verdict]));
    this.samples.replaceChildren(...drawParts(samples.length ? samples : [{ part: "paragraph", text: "Set a threshold to see what lies on either side of it." }]));
    this.command.textContent = command;
    this.status.textContent = "Drag a handle, or type a threshold. This command keeps exactly the blue documents:";
    Object.assign(this.fromAll, { hidden: source === null, textContent: `Only from ${source} ✕` });
    this.drawBars(bars);
    this.place({ min, max });
    this.listSources(sources);
  }

  drawBars({ kept, dropped }) {
    const tallest = Math.max(1, ...kept.map((n, i) => n + dropped[i]));
    const piece = (className, n) => {
      const made = element("i", { className });
      made.style.height = n ? `max(1px, ${(100 * n) / tallest}%)` : 0;
      return made;
    };
    this.bars.replaceChildren(...kept.map((n, i) => element("div", { title: `${count(n)} kept, ${count(dropped[i])} dropped` }, piece("dropped", dropped[i]), piece("kept", n))));
    const { low, high, is_log: isLog } = this.scale;
    const most = innerWidth < 640 ? 5 : 10;
    const rounds = (steps) => ticksBetween(Math.floor(Math.log10(low)), Math.log10(high) + 1, 99).filter(Number.isInteger).flatMap((power) => steps.map((step) => step * 10 ** power));
    const within = (values) => values.filter((value) => value >= low && value <= high);
    const values = isLog ? [[1, 2, 5], [1, 3], [1]].map((steps) => within(rounds(steps))).find((each, i) => each.length <= most || i === 2) : ticksBetween(low, high, most);
    const tick = (value) => {
      const made = element("span", {}, value.toLocaleString("en-US", { maximumSignificantDigits: 6, notation: value >= 1e4 ? "compact" : "standard" }));
      made.style.left = `${100 * this.shareOf(value)}%`;
      return made;
    };
    this.ticks.replaceChildren(...values.map(tick));
  }

  /** The table stays while its sources do, so that it keeps the focus. */
  listSources({ columns, cells }) {
    const isSame = JSON.stringify(cells[0]) === JSON.stringify(this.cells?.[0]);
    this.cells = cells;
    if (isSame) {
      this.listing.loaded.clear();
      return this.listing.update();
    }
    const source = {
      rows: (ids) => ids.map((id) => this.cells.map((column) => column[id])),
      column: (wanted) => this.cells[columns.findIndex(({ name }) => name === wanted)],
    };
    const onChoose = (id) => {
      state.set({ source: this.cells[0][id] }, { step: true });
      this.samples.parentNode.scrollIntoView({ block: "nearest" });
    };
    const hadFocus = this.by.contains(document.activeElement);
    this.listing = new Listing(source, { name: "sources", noun: "source", size: cells[0].length, columns, onChoose: this.isFrozen ? null : onChoose, isPlain: true });
    this.listing.bar.prepend(this.by);
    this.sources.replaceChildren(element("section", { className: "card parts" }, this.listing.bar, this.listing.problem, this.listing.frame));
    if (hadFocus) this.by.lastChild.focus();
    return this.listing.start();
  }

  /** A page that is served to another machine may not write to the clipboard, so the command is selected too. */
  copy() {
    getSelection().selectAllChildren(this.command);
    navigator.clipboard?.writeText(this.command.textContent).catch(() => {});
  }
}

PARTS.threshold = (part) => new Threshold(part).node;
