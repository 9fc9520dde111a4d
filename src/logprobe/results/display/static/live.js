// The editor, and its conversation with the server. A newer request aborts the older.

const TYPING_PAUSE_MS = 250;
const OTHER_MODEL = "\u0000other";
const STORED_CHOICES = "logprobe.choices";
const KEPT_CHOICES = ["versus", "temperature", "bias", "source", "probability", "select", "seed"];
const SLIDERS = { temperature: "temperature", bias: "bias_scale" }; // each one's field in a request
const SPACED_LETTER = /(?!\p{Script=Han})[\p{L}\p{N}]/u; // of a script whose words are parted by spaces
const NO_MODEL = "Type a hub name or a folder beside “Another model…” and press Enter, or choose a model from the list.";

class Live {
  constructor(viewer, server) {
    Object.assign(this, { viewer, server, controller: null, shownFor: null, seed: -1 });
    viewer.live = this;
    this.about = new Map(Object.entries(server.kinds).map(([name, kind]) => [name, { kind }])); // the `model` event tells more
    $("model").append(...server.models.map((name) => new Option(name, name)));
    $("versus").append(...server.models.map((name) => new Option(name, name)));
    if (server.any_model) for (const id of ["model", "versus"]) $(id).append(new Option("Another model…", OTHER_MODEL));
    $("examples").append(...server.examples.map((example, i) => new Option(example.title, i)));
    this.editor = new Editor(server.text ?? server.examples[0].text, (how) => (how?.typing ? this.requestSoon() : this.request()));
    this.listen();
    if (performance.getEntriesByType("navigation")[0]?.type !== "navigate") this.restoreChoices();
    this.request();
  }

  storeChoices() {
    const values = Object.fromEntries(KEPT_CHOICES.map((id) => [id, $(id).value]));
    if (values.versus === OTHER_MODEL) values.versus = ""; // it has not answered
    sessionStorage.setItem(STORED_CHOICES, JSON.stringify({ offered: this.server.models, model: this.model, values }));
  }

  /** After a reload or the browser's Back, set the controls as they were left, before anything is scored. */
  restoreChoices() {
    const { offered, model, values } = JSON.parse(sessionStorage.getItem(STORED_CHOICES)) ?? {};
    if (String(offered) !== String(this.server.models)) return;
    if (values.versus) this.listModel(values.versus);
    this.useModel(model);
    for (const id of KEPT_CHOICES) $(id).value = values[id];
  }

  get model() {
    return $("model").value === OTHER_MODEL ? $("other-model").value.trim() : $("model").value;
  }

  get versus() {
    return $("versus").value === OTHER_MODEL ? $("other-versus").value.trim() : $("versus").value;
  }

  /** An offered model that is masked, or one to fetch. */
  maskedModel(example) {
    return this.server.models.find((name) => this.about.get(name).kind === "masked") ?? example.model;
  }

  /** Take in what the server says of a model, and tell whether a choice has turned out not to apply to it. */
  learn(model, about) {
    const { key } = this;
    this.about.set(model, about);
    this.fitControls();
    return this.key !== key;
  }

  /** Show only the controls that apply to the model, as far as it is known. */
  fitControls() {
    const { kind, takes = Object.values(SLIDERS) } = this.about.get(this.model) ?? {};
    for (const [id, field] of Object.entries(SLIDERS)) $(id).closest("label").hidden = !takes.includes(field);
    const rivals = [...$("versus").options].slice(1);
    for (const option of rivals) {
      const other = this.about.get(option.value)?.kind;
      const isIdle = option.value === this.model && this.sliders.bias_scale === 1; // it would be compared with itself
      option.hidden = option.disabled = isIdle || Boolean(kind && other && kind !== other);
      if (option.hidden && option.selected) $("versus").value = "";
    }
    $("versus").closest("label").hidden = rivals.every((option) => option.hidden);
    $("other-versus").hidden = $("versus").value !== OTHER_MODEL;
    const mayBeMasked = this.server.models.some((name) => !this.about.get(name).kind);
    this.server.examples.forEach((example, i) => {
      const option = $("examples").options[i + 1];
      option.hidden = option.disabled = Boolean(example.compare) && !this.maskedModel(example) && !mayBeMasked;
    });
  }

  /** Colour by the difference from this model, or with "" by the first model's own scores. */
  showRival(name) {
    if (name === $("rival").value) return;
    if (!$("rival").value) this.ownUnit = $("unit").value; // differences are per word
    if (!name) $("unit").value = this.ownUnit;
    this.viewer.offerRivals([name].filter(Boolean));
    this.viewer.layOut();
  }

  get choices() {
    return { ...this.sliders, context: $("source").value, media: this.attachment?.url, versus: this.versus || null, select: $("select").value, seed: Number($("seed").value) };
  }

  /** All that decides the scores. What is shown for another key is old. */
  get key() {
    return JSON.stringify([this.model, this.editor.now.text, { ...this.choices, media: this.attachment?.id }]);
  }

  requestSoon() {
    this.begin("Scoring…");
    this.timer = setTimeout(() => this.request(), TYPING_PAUSE_MS);
  }

  stop() {
    clearTimeout(this.timer);
    this.controller?.abort();
  }

  /** Stop the last task, and give the signal that stops this one. */
  begin(task) {
    const { viewer } = this;
    this.stop();
    this.controller = new AbortController();
    showError(null);
    $("stopped").hidden = true;
    this.working(task);
    viewer.stale = this.key !== this.shownFor;
    if (viewer.result && !viewer.stale) viewer.result.data.unfinished ||= viewer.result.masked;
    this.refreshSoon();
    return this.controller.signal;
  }

  /** Throws if the text or the model can't be sent. */
  check(text) {
    const half = text.search(/\p{Surrogate}/u);
    if (!this.model) throw new Error(NO_MODEL);
    if (half >= 0) {
      const where = half ? `after “${text.slice(Math.max(0, half - 20), half).replace(/\p{Surrogate}/u, "")}”` : "at its start";
      throw new Error(`The text has half of a character, such as a cut emoji, ${where}. Delete it.`);
    }
  }

  async request() {
    this.fitControls();
    this.showRival(this.versus);
    const { viewer, model, choices, key } = this;
    const { text } = this.editor.now;
    const subject = JSON.stringify([model, text]);
    if (subject !== this.subject) Object.assign(viewer, { picked: new Set(), all: false });
    this.subject = subject;
    viewer.all ||= Boolean(choices.versus);
    $("again").hidden = text !== this.continued?.text;
    this.showSliders();
    const signal = this.begin("Scoring…");
    if (!text.trim()) return this.finish(text ? "The text is only whitespace. Type something to score." : "Type or paste a text to score.");
    let wanted = { mask_probability: Number($("probability").value), up_to: Number(viewer.all), tokens: [...viewer.picked] };
    if (viewer.compared.length) wanted = { mask_probability: viewer.compared.at(-1) };
    try {
      this.check(text);
      const began = performance.now();
      let isWhole = false;
      for await (const event of this.events("score", { model, text, ...choices, ...wanted }, signal)) {
        if (event.event === "model" && this.learn(model, event)) return this.request();
        this.handle(event, key);
        isWhole ||= event.event === (choices.versus ? "versus" : "summary");
      }
      if (!isWhole) throw new Error(NO_SERVER);
      this.finish(`Done in ${((performance.now() - began) / 1000).toFixed(1)} s`);
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
  }

  /** Have the model write on from a prompt, then score the whole. */
  async write(prompt) {
    const signal = this.begin("Continuing…");
    this.seed += 1;
    try {
      this.check(prompt);
      let written = null;
      for await (const event of this.events("generate", { model: this.model, text: prompt, seed: this.seed, ...this.sliders }, signal)) {
        if (event.event === "continuation") written = event.text;
        else this.handle(event);
      }
      if (written === null) throw new Error(NO_SERVER);
      if (written) this.editor.continueWith(prompt, written);
      else this.request();
      if (written) this.continued = { prompt, text: this.editor.now.text };
      $("again").hidden = this.editor.now.text !== this.continued?.text;
      $("stopped").hidden = Boolean(written);
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
  }

  get sliders() {
    const value = (id) => ($(id).closest("label").hidden ? 1 : Number($(id).value));
    return Object.fromEntries(Object.entries(SLIDERS).map(([id, field]) => [field, value(id)]));
  }

  showSliders() {
    for (const id of ["temperature", "bias"]) $(`${id}-value`).value = Number($(id).value).toFixed(2);
  }

  fail(error) {
    showError(error.message);
    this.finish("", true);
  }

  async *events(route, body, signal) {
    const response = await ask(route, { method: "POST", body: JSON.stringify(body), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const read = () => reader.read().catch(() => Promise.reject(new Error(NO_SERVER)));
    let rest = "";
    for (let part = await read(); !part.done; part = await read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        signal.throwIfAborted();
        yield JSON.parse(line);
      }
    }
    signal.throwIfAborted();
  }

  handle({ event, ...content }, key) {
    const { viewer } = this;
    if (event === "error") throw new Error(content.error);
    if (event === "progress") return this.working(content.task, content.total ? content.done / content.total : null);
    if (event === "tokens" && key !== this.shownFor) {
      this.listModel(JSON.parse(key)[0]);
      this.shownFor = key;
      viewer.show(new Result({ ...content, written: this.editor.now.written, unfinished: true }));
      $("continue").hidden = !content.can_write;
      $("source").hidden = content.settings.kind !== "encoder-decoder" && !this.attachment;
      if (this.wantsMasked && !viewer.result.masked) showError("This example needs a masked model, such as BERT. Choose one.");
      this.wantsMasked = false;
    }
    if (event === "versus") {
      this.listModel(JSON.parse(key)[2].versus);
      viewer.result.data.versus = [content];
      viewer.layOut();
    }
    if (event === "scores") viewer.result.fill(content);
    if (event === "summary") viewer.result.data.unfinished = false;
    if (event === "summary" || event === "random_masking") viewer.result.data[event] = content;
    this.refreshSoon();
  }

  refreshSoon() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.viewer.refresh();
    });
  }

  working(task, share = null) {
    this.viewer.busy = true;
    $("status").textContent = task;
    if (share === null) $("progress").removeAttribute("value");
    else $("progress").value = share;
    $("progress").hidden = $("cancel").hidden = false;
    $("resume").hidden = true;
  }

  /** Figures of another text or model never outlast the attempt to replace them. */
  finish(status, unfinished = false) {
    if (this.viewer.stale) {
      this.shownFor = null;
      this.viewer.show(null);
    }
    if (!this.viewer.result?.rival) this.showRival(""); // a comparison that failed would leave every word gray
    this.viewer.busy = false;
    $("status").textContent = status;
    $("progress").hidden = $("cancel").hidden = true;
    $("resume").hidden = !unfinished;
    this.viewer.refresh();
  }

  /** Put an alternative in a cell's place. It brings its own leading space, which some tokenizers keep outside. */
  replace(cell, label) {
    const { result } = this.viewer;
    const { string: text, markers } = result.data;
    if (this.viewer.stale) return; // the user has typed on, and the cell is no longer there
    let start = result.unit(result.tokens.start[cell.lead]);
    let end = result.unit(cell.end);
    const old = text.slice(start, end);
    if ("word" in cell && LETTER.test(old)) end -= old.match(/[^\p{L}\p{N}\p{M}]*$/u)[0].length; // its comma stays
    const taken = result.unit(result.tokens.end[cell.lead - 1] ?? 0);
    if (start > taken && text[start - 1] === " ") start -= 1;
    const opensLine = text[start] !== " " && (start === 0 || text[start - 1] === "\n");
    this.viewer.attend(null);
    if (markers[label] === true) return this.editor.replace(text.slice(0, start));
    let typed = opensLine && label.trim() ? label.replace(/^ /, "") : label;
    if (this.about.get(this.model)?.ignores_spaces) typed = spacedBetween(text.slice(0, start), label, text.slice(start, end), text.slice(end));
    this.editor.replace(text.slice(0, start) + typed + text.slice(end));
  }

  /** Score the text given an image or a recording, or with null alone again. */
  attach(attachment) {
    this.attachment = attachment;
    showMedia($("attached"), attachment ? [attachment] : []);
    $("attachment").hidden = !attachment;
    this.sourceHint ??= $("source").placeholder;
    $("source").placeholder = attachment ? "A question or other context, if there is one" : this.sourceHint;
    this.request();
  }

  async open(file) {
    try {
      const suffix = file.name.toLowerCase().match(/\.(flac|ogg|opus|wav|mp3)$/)?.[1]; // to which not every system gives a type
      const type = suffix ? `audio/${suffix.replace("opus", "ogg")}` : file.type;
      const kind = type.match(/^(image|audio)\//)?.[1];
      if (kind && file.size > this.server.max_media_bytes) {
        throw new Error(`${file.name} has more than the ${count(this.server.max_media_bytes)} bytes that the viewer takes. Use logprobe score -o page.html.`);
      }
      if (kind) {
        const reader = new FileReader();
        reader.onload = () => this.attach({ kind, name: file.name, url: reader.result, id: performance.now() });
        return reader.readAsDataURL(file.slice(0, file.size, type));
      }
      if (file.size > 4 * this.server.max_characters + 4) {
        throw new Error(`${file.name} is longer than the ${count(this.server.max_characters)} characters that the viewer takes. Use logprobe score -o page.html.`);
      }
      const bytes = new Uint8Array(await file.arrayBuffer());
      const encoding = { 0xfffe: "utf-16le", 0xfeff: "utf-16be" }[(bytes[0] << 8) | bytes[1]] ?? "utf-8";
      const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
      if (text.includes('<script id="boot"')) throw new Error(`${file.name} is a finished page. Open it in a tab of its own.`);
      this.editor.replace(text, []);
    } catch (error) {
      showError(error instanceof TypeError ? `${file.name} is not Unicode text. Save it as UTF-8.` : error.message);
    }
  }

  listen() {
    const { viewer } = this;
    $("temperature").oninput = $("bias").oninput = () => {
      this.showSliders();
      this.requestSoon();
    };
    // A space after a word belongs to the next token, and a model that is given it writes nonsense.
    $("continue").onclick = () => this.write(this.editor.now.text.replace(/(?<=\S) $/, ""));
    $("again").onclick = () => this.write(this.continued.prompt);
    $("select").onchange = $("seed").onchange = () => {
      viewer.picked.clear();
      this.request();
    };
    addEventListener("pagehide", () => this.storeChoices());
    $("source").oninput = () => this.requestSoon();
    $("detach").onclick = () => this.attach(null);
    $("resume").onclick = () => this.request();
    $("versus").onchange = () => {
      this.request();
      $("other-versus").focus();
    };
    $("cancel").onclick = () => {
      this.stop();
      this.finish("Cancelled", true);
    };
    $("analyze-all").onclick = () => {
      viewer.all = true;
      $("compare").checked = false;
      viewer.layOut();
      this.request();
    };
    $("model").onchange = () => {
      $("other-model").hidden = $("model").value !== OTHER_MODEL;
      $("other-model").focus();
      if (this.model) return this.request();
      this.begin("");
      this.finish(NO_MODEL);
    };
    $("model-form").onsubmit = (event) => {
      event.preventDefault();
      this.request();
    };
    $("examples").onchange = () => {
      const example = this.server.examples[$("examples").value];
      $("examples").value = "";
      $("compare").checked = Boolean(example.compare);
      if (example.compare) $("compared").value = example.compare.join(", ");
      const masked = example.compare && this.maskedModel(example);
      if (masked && !viewer.result?.masked) this.useModel(masked);
      this.wantsMasked = Boolean(example.compare) && !viewer.result?.masked;
      this.shownFor = null;
      this.editor.replace(example.text, []);
    };
    document.ondragover = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("editor").classList.add("dropping");
    };
    document.ondragleave = () => $("editor").classList.remove("dropping");
    document.ondrop = (event) => {
      $("editor").classList.remove("dropping");
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.open(event.dataTransfer.files[0]);
    };
  }

  isListed(name) {
    return [...$("model").options].some((option) => option.value === name);
  }

  useModel(name) {
    $("model").value = this.isListed(name) ? name : OTHER_MODEL;
    $("other-model").hidden = this.isListed(name);
    $("other-model").value = this.isListed(name) ? "" : name;
  }

  /** A name joins the lists once its model has answered. */
  listModel(name) {
    if (!this.isListed(name)) for (const id of ["model", "versus"]) $(id).add(new Option(name, name), id === "model" ? 0 : null);
    if (name === this.model) this.useModel(name);
    if (name === this.versus) [$("versus").value, $("other-versus").value] = [name, ""];
    this.fitControls();
  }
}

/** An alternative in place of `old`, for a tokenizer whose labels have spaces that say nothing of the text's own. */
function spacedBetween(before, label, old, after) {
  const bare = label.trimStart();
  const joins = (left, right) => SPACED_LETTER.test([...left.slice(-2)].at(-1) ?? "") && SPACED_LETTER.test([...right.slice(0, 2)][0] ?? "");
  const clings = bare === label || /^[.,;:!?)\]}%]$/.test(bare); // the rest of a word, or a closing mark
  const lead = !clings && (old[0] === " " || joins(before, bare));
  const trail = !LETTER.test(old) && joins(bare, after);
  return `${lead ? " " : ""}${bare}${trail ? " " : ""}`;
}
