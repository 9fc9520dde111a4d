// A corpus's distribution, with two thresholds to drag. The server says what they would drop, and a downloaded page keeps its last answer.

const SLIDER_STEPS = 200;
const DRAGGING_MS = 120; // between two questions while a handle is dragged
const ASKED = ["measure", "by", "min", "max", "junk", "source", "samples"]; // the names in the state that the server is sent
const NO_BOUND = "none";

class Threshold {
  constructor(part) {
    Object.assign(this, { part, isFrozen: Boolean(part.answer), scale: { low: 0, high: 1 }, bounds: { min: null, max: null } });
    for (const name of ["verdict", "sources", "samples"]) this[name] = element("div", { className: "parts", id: name });
    this.verdict.ariaLive = "polite";
    this.by = element("label", {}, "Sources by", this.menu("by", part.columns));
    this.node = element("div", { className: "parts threshold" }, this.verdict, this.plotCard(), this.sources, this.samplesCard());
    if (this.isFrozen) this.freeze();
    else state.watch(ASKED, () => this.ask());
  }

  menu(name, values, labels = values) {
    return state.bind(name, element("select", { disabled: this.isFrozen }, ...values.map((value, i) => new Option(labels[i], value))));
  }

  plotCard() {
    const measure = this.menu("measure", this.part.measures);
    measure.addEventListener("input", () => state.set({ min: null, max: null }));
    const junk = state.bind("junk", element("input", { type: "checkbox", disabled: this.isFrozen }));
    const title = "Duplicates, repetition, padding and text that the tokenizer lacks, as logprobe filter removes them when it ranks";
    const { min, max } = (this.ends = { min: this.endFor("min", "Drop below"), max: this.endFor("max", "Drop above") });
    this.bars = element("div", { className: "bars" });
    this.ticks = element("div", { className: "ticks muted" });
    this.status = element("p", { className: "muted", role: "status" });
    this.command = element("code", { id: "command" });
    this.copying = element("button", { onclick: () => this.copy() }, "Copy");
    const controls = [element("label", {}, "Measure", measure), min.label, max.label, element("label", { title }, junk, "Drop junk too")];
    const plot = element("div", { className: "distribution" }, this.bars, min.shade, max.shade, min.slider, max.slider);
    const command = element("div", { className: "command" }, this.command, this.copying);
    return element("section", { className: "card parts" }, element("div", { className: "row" }, ...controls), element("div", {}, plot, this.ticks), this.status, command);
  }

  samplesCard() {
    const which = element("label", {}, "Chosen", this.menu("samples", ["nearest", "random"], ["nearest to the threshold", "at random"]));
    this.fromAll = element("button", { hidden: true, disabled: this.isFrozen, onclick: () => state.set({ source: null }, { step: true }) });
    const [key] = drawParts([this.part.key]);
    const bar = element("div", { className: "row" }, element("h2", {}, "Samples"), which, this.fromAll, element("span", { className: "spacer" }), key);
    return element("section", { className: "card parts" }, bar, this.samples);
  }

  /** A threshold has a slider over the bars, a box to type it in, and a shade over what it drops. */
  endFor(name, words) {
    const slider = element("input", { type: "range", max: SLIDER_STEPS, ariaLabel: `${words}, to drag`, className: name, disabled: this.isFrozen });
    const box = element("input", { inputMode: "decimal", placeholder: "none", autocomplete: "off", id: name, disabled: this.isFrozen });
    slider.oninput = () => this.move(name, this.valueAt(name, Number(slider.value)), true);
    box.onchange = () => {
      const typed = box.value.trim();
      if (Number.isFinite(readNumber(typed)) && !typed.endsWith("%")) this.move(name, typed ? readNumber(typed) : null);
      else showError(`A threshold must be a value of the measure, such as 1.5, not “${typed}”.`);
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
    this.setStale(true);
    const settle = () => {
      this.dragging = isDragged && this.isAsking ? setTimeout(settle, DRAGGING_MS) : null; // a slow server gets no backlog
      if (this.dragging) return;
      const typed = { min: this.bounds.min ?? NO_BOUND, max: this.bounds.max ?? NO_BOUND };
      if (state.has(typed)) this.ask();
      else state.set(typed, { step: !isDragged });
    };
    if (isDragged) this.dragging ??= setTimeout(settle, DRAGGING_MS);
    else settle();
  }

  place(bounds) {
    this.bounds = bounds;
    for (const [name, { slider, box, shade }] of Object.entries(this.ends)) {
      const value = bounds[name];
      const share = value === null ? Number(name === "max") : this.shareOf(value);
      if (this.valueAt(name, Number(slider.value)) !== value) slider.value = share * SLIDER_STEPS;
      if (box.dataset.shown !== String(value)) box.value = value ?? ""; // else the user may be typing in it
      box.dataset.shown = value;
      slider.ariaValueText = value ?? NO_BOUND;
      if (name === "min") slider.style.zIndex = Number(share > 0.5); // where both meet, the one that can leave is on top
      shade.style.width = `${100 * (name === "min" ? share : 1 - share)}%`;
    }
  }

  /** Until the answer is there, the old figures are dimmed and can't be taken away. */
  async ask() {
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    const query = Object.fromEntries(ASKED.map((name) => [name, state.get(name)]));
    this.isAsking = true;
    this.setStale(true);
    if (query.junk === "true" && !this.knowsJunk) this.status.textContent = "Reading every text once, to find the junk…";
    try {
      const answer = await (await ask(`threshold?${new URLSearchParams({ ...query, run: this.part.run })}`, { signal })).json();
      if (signal.aborted) return;
      this.knowsJunk ||= query.junk === "true";
      this.part.answer = { ...answer, command: answer.command_to_share };
      showError(null);
      await this.draw(answer);
      this.setStale(signal.aborted || Boolean(this.dragging));
    } catch (error) {
      if (signal.aborted) return;
      this.status.textContent = this.part.answer ? "The dimmed figures are those of the last answer." : "";
      showError(error.message);
    } finally {
      if (!signal.aborted) this.isAsking = false;
    }
  }

  setStale(isStale) {
    for (const node of [this.verdict, this.sources, this.samples, this.command]) node.classList.toggle("stale", isStale);
    this.node.ariaBusy = isStale;
    for (const button of [$("download-html"), this.copying, this.listing?.download]) if (button) button.disabled = isStale;
  }

  freeze() {
    this.draw(this.part.answer);
    this.status.textContent += " (This page is a copy. To move the thresholds, open the run with logprobe view.)";
  }

  draw({ verdict, min, max, scale, bars, command, sources, source, samples }) {
    this.scale = scale;
    this.verdict.replaceChildren(...drawParts([verdict]));
    this.samples.replaceChildren(...drawParts(samples.length ? samples : [{ part: "paragraph", text: "Set a threshold to see what lies on either side of it." }]));
    this.command.textContent = command;
    const tallest = Math.max(1, ...bars.kept.map((n, i) => n + bars.dropped[i]));
    this.status.textContent = `The tallest bar has ${plural(tallest, "document")}, and the outer bars take in all beyond them. This command keeps the blue ones.`;
    Object.assign(this.fromAll, { hidden: source === null, textContent: `Only from ${source} ✕` });
    this.drawBars(bars, tallest);
    this.drawTicks();
    if (!this.dragging) this.place({ min, max });
    return this.listSources(sources);
  }

  drawBars({ kept, dropped }, tallest) {
    const piece = (className, n) => {
      const made = element("i", { className });
      made.style.height = n ? `max(1px, ${(100 * n) / tallest}%)` : 0;
      return made;
    };
    this.bars.replaceChildren(...kept.map((n, i) => element("div", { title: `${count(n)} kept, ${count(dropped[i])} dropped` }, piece("dropped", dropped[i]), piece("kept", n))));
  }

  drawTicks() {
    const { low, high, is_log: isLog } = this.scale;
    const most = innerWidth < 640 ? 5 : 10;
    const powers = Array.from({ length: isLog ? Math.log10(high / low) + 2 : 0 }, (_, i) => 10 ** (Math.floor(Math.log10(low)) + i));
    const rounds = [1, 2, 5].flatMap((step) => powers.map((power) => step * power)).filter((value) => value >= low && value <= high);
    let values = isLog ? rounds : ticksBetween(low, high, most);
    if (isLog && rounds.length > most) values = powers.filter((power, i) => rounds.includes(power) && i % Math.ceil(powers.length / (most + 2)) === 0);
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
    if (isSame) return this.listing.reload(cells[0].length);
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
