// The editor, and its conversation with the server. A newer request aborts the older.

const TYPING_PAUSE_MS = 250;
const OTHER_MODEL = "\u0000other";

class Live {
  constructor(viewer, server) {
    Object.assign(this, { viewer, server, controller: null, shownFor: null });
    viewer.live = this;
    this.token = new URLSearchParams(location.search).get("token");
    $("model").append(...server.models.map((name) => new Option(name)));
    $("versus").append(...server.models.map((name) => new Option(name)));
    if (server.any_model) $("model").append(new Option("Another model…", OTHER_MODEL));
    $("examples").append(...server.examples.map((example, i) => new Option(example.title, i)));
    $("input").value = server.text ?? server.examples[0].text;
    this.listen();
    this.request();
  }

  requestSoon() {
    this.stop();
    this.viewer.busy = true;
    this.timer = setTimeout(() => this.request(), TYPING_PAUSE_MS);
  }

  stop() {
    clearTimeout(this.timer);
    this.controller?.abort();
    this.controller = null;
  }

  async request() {
    this.stop();
    const { viewer } = this;
    const [text, model] = [$("input").value, $("model").value];
    if (model === OTHER_MODEL) return this.finish("");
    const subject = JSON.stringify([model, text]);
    if (subject !== this.subject) Object.assign(viewer, { picked: new Set(), all: false });
    this.subject = subject;
    const versus = $("versus").value || null;
    viewer.all ||= Boolean(versus);
    $("error").hidden = true;
    $("again").hidden = text !== this.continued?.text;
    this.showSliders();
    if (!text.trim()) {
      this.shownFor = null;
      viewer.show(null);
      return this.finish("");
    }
    const choices = { ...this.sliders, versus, select: $("select").value, seed: Number($("seed").value) };
    const wanted = {
      mask_probability: Number($("probability").value),
      up_to: viewer.all ? 1 : Math.max(0, ...viewer.compared),
      tokens: [...viewer.picked],
    };
    const key = JSON.stringify([subject, choices]);
    const controller = (this.controller = new AbortController());
    this.working("Scoring…");
    $("text").classList.toggle("stale", key !== this.shownFor);
    viewer.refresh();
    try {
      const began = performance.now();
      for await (const event of this.events("score", { model, text, ...choices, ...wanted }, controller.signal)) {
        if (controller.signal.aborted) return;
        this.handle(event, key);
      }
      this.finish(`Done in ${((performance.now() - began) / 1000).toFixed(1)} s`);
    } catch (error) {
      if (!controller.signal.aborted) this.fail(error);
    }
  }

  /** Have the model write on from a prompt, then score the whole. */
  async write(prompt) {
    this.stop();
    const { signal } = (this.controller = new AbortController());
    const seed = (this.continued?.seed ?? -1) + 1;
    $("error").hidden = true;
    this.working("Continuing…");
    try {
      for await (const event of this.events("generate", { model: $("model").value, text: prompt, seed, ...this.sliders }, signal)) {
        if (signal.aborted) return;
        if (event.event === "continuation") $("input").value = prompt + event.text;
        else this.handle(event);
      }
      this.continued = { prompt, text: $("input").value, seed };
      this.request();
    } catch (error) {
      if (!signal.aborted) this.fail(error);
    }
  }

  get sliders() {
    return { temperature: Number($("temperature").value), bias_scale: Number($("bias").value) };
  }

  showSliders() {
    for (const id of ["temperature", "bias"]) $(`${id}-value`).value = Number($(id).value).toFixed(2);
  }

  fail(error) {
    const unreachable = error instanceof TypeError;
    $("error").textContent = unreachable ? "The server doesn't answer. Start logprobe view again." : error.message;
    $("error").hidden = false;
    this.finish("", true);
  }

  async *events(route, body, signal) {
    const headers = { "Content-Type": "application/json", ...(this.token && { Authorization: `Bearer ${this.token}` }) };
    const response = await fetch(`api/${route}`, { method: "POST", headers, body: JSON.stringify(body), signal });
    if (!response.ok) throw new Error((await response.json()).error);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  }

  handle({ event, ...content }, key) {
    const { viewer } = this;
    if (event === "error") throw new Error(content.error);
    if (event === "progress") return this.working(content.task, content.total ? content.done / content.total : null);
    if (event === "tokens" && key !== this.shownFor) {
      this.shownFor = key;
      const result = new Result(content);
      if (content.string === this.continued?.text) result.written = [...this.continued.prompt].length;
      $("continue").hidden = result.masked;
      viewer.show(result);
      if (viewer.compared.length && this.comparedFor !== key) {
        this.comparedFor = key; // the first request for a masked model couldn't know that it has panels to fill
        this.request();
      }
    }
    if (event === "versus") viewer.offer([content]);
    if (event === "scores") viewer.result.fill(content);
    if (event === "summary" || event === "random_masking") viewer.result.data[event] = content;
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      viewer.refresh();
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

  finish(status, unfinished = false) {
    this.viewer.busy = false;
    $("status").textContent = status;
    $("progress").hidden = $("cancel").hidden = true;
    $("resume").hidden = !unfinished;
    this.viewer.refresh();
  }

  /** Put an alternative in a cell's place. It brings its own leading space, which some tokenizers keep outside. */
  replace(cell, label) {
    const { result } = this.viewer;
    const text = result.data.string;
    if ($("input").value !== text) return; // the user has typed on, and the cell is no longer there
    let [start, end] = [result.unit(cell.start), result.unit(cell.end)];
    if (text[start] !== " " && text[start - 1] === " ") start -= 1;
    const opensLine = text[start] !== " " && (start === 0 || text[start - 1] === "\n");
    $("input").setRangeText(opensLine && label.trim() ? label.replace(/^ /, "") : label, start, end, "end");
    this.viewer.attend(null);
    this.request();
  }

  async open(file) {
    try {
      if (file.size > 4 * this.server.max_characters + 4) {
        throw new Error(`${file.name} is longer than the ${count(this.server.max_characters)} characters that the viewer takes. Use logprobe score -o page.html.`);
      }
      const bytes = new Uint8Array(await file.arrayBuffer());
      const encoding = { 0xfffe: "utf-16le", 0xfeff: "utf-16be" }[(bytes[0] << 8) | bytes[1]] ?? "utf-8";
      $("input").value = new TextDecoder(encoding, { fatal: true }).decode(bytes);
      this.request();
    } catch (error) {
      $("error").textContent = error instanceof TypeError ? `${file.name} is not Unicode text. Save it as UTF-8.` : error.message;
      $("error").hidden = false;
    }
  }

  listen() {
    const { viewer } = this;
    $("input").oninput = () => this.requestSoon();
    $("temperature").oninput = $("bias").oninput = () => {
      this.showSliders();
      this.requestSoon();
    };
    $("continue").onclick = () => this.write($("input").value.trimEnd());
    $("again").onclick = () => this.write(this.continued.prompt);
    $("select").onchange = $("seed").onchange = () => {
      viewer.picked.clear();
      this.request();
    };
    $("resume").onclick = $("versus").onchange = () => this.request();
    $("cancel").onclick = () => {
      this.stop();
      this.finish("Cancelled", true);
    };
    $("analyze-all").onclick = () => {
      viewer.all = true;
      this.request();
    };
    $("model").onchange = () => {
      $("other-model").hidden = $("model").value !== OTHER_MODEL;
      $("other-model").focus();
      this.request();
    };
    $("model-form").onsubmit = (event) => {
      event.preventDefault();
      this.useModel($("other-model").value.trim());
      this.request();
    };
    $("examples").onchange = () => {
      const example = this.server.examples[$("examples").value];
      $("examples").value = "";
      $("input").value = example.text;
      $("compare").checked = Boolean(example.compare);
      if (example.compare) $("compared").value = example.compare.join(", ");
      if (example.model && !viewer.result?.masked) this.useModel(example.model);
      if (viewer.result) viewer.layOut();
      this.request();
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

  useModel(name) {
    if (!name) return;
    if (![...$("model").options].some((option) => option.value === name)) {
      $("model").prepend(new Option(name));
      $("versus").append(new Option(name));
    }
    $("model").value = name;
    $("other-model").hidden = true;
  }
}
