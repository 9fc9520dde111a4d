// The user's text. Whatever replaces it can be undone, and it outlasts a reload.

const STORED = "logprobe.text";
const STEPS_KEPT = 30;

class Editor {
  /** `start` is the text that the server was started with. */
  constructor(start, onChange) {
    Object.assign(this, { start, onChange, past: [], future: [] });
    const stored = JSON.parse(sessionStorage.getItem(STORED));
    if (stored) Object.assign(this, { past: stored.past, future: stored.future });
    if (stored && stored.start !== start) this.past.push(stored.now);
    this.put(stored?.start === start ? stored.now : { text: start, written: [] });
    $("input").oninput = () => {
      this.now = this.edited($("input").value);
      this.store();
      onChange({ typing: true });
    };
    $("undo").onclick = () => this.step(this.past, this.future);
    $("redo").onclick = () => this.step(this.future, this.past);
    document.addEventListener("keydown", (event) => this.onKey(event));
  }

  /** `written` are the [start, end] of what the model wrote. By default those that the change leaves alone. */
  replace(text, written = this.edited(text).written) {
    if (text !== this.now.text) {
      this.past = [...this.past, this.now].slice(-STEPS_KEPT);
      this.future = [];
    }
    this.put({ text, written });
    this.onChange();
  }

  /** Keep the `prompt`, with which the text begins, and add what the model wrote. */
  continueWith(prompt, continuation) {
    const text = prompt + continuation.replace(/\r\n?/g, "\n"); // as the text area will have it
    this.replace(text, [...this.edited(prompt).written, [prompt.length, text.length]]);
  }

  /** The state after a change to one stretch of the text, which is then no longer the model's. */
  edited(text) {
    const old = this.now.text;
    const most = Math.min(old.length, text.length);
    let head = 0;
    while (head < most && old[head] === text[head]) head++;
    let tail = 0;
    while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
    const shift = text.length - old.length;
    const parts = ([start, end]) => [[start, Math.min(end, head)], [Math.max(start, old.length - tail) + shift, end + shift]];
    return { text, written: this.now.written.flatMap(parts).filter(([start, end]) => start < end) };
  }

  step(from, to) {
    if (!from.length) return;
    to.push(this.now);
    this.put(from.pop());
    this.onChange();
  }

  put({ text, written }) {
    $("input").value = text;
    this.now = { text: $("input").value, written };
    this.placed = this.now.text;
    $("undo").disabled = !this.past.length;
    $("redo").hidden = !this.future.length;
    this.store();
  }

  /** The browser undoes typing, back to the last replacement. From there on the steps are ours. Other boxes have their own. */
  onKey(event) {
    const key = event.key.toLowerCase();
    if (!(event.ctrlKey || event.metaKey) || !["z", "y"].includes(key) || event.target.matches("input, #source")) return;
    if (this.now.text !== this.placed) return;
    const button = $(key === "y" || event.shiftKey ? "redo" : "undo");
    if (button.hidden) return;
    event.preventDefault();
    button.click();
  }

  store() {
    const { start, now, past, future } = this;
    for (const kept of [{ past, future }, { past: [], future: [] }]) {
      try {
        return sessionStorage.setItem(STORED, JSON.stringify({ start, now, ...kept }));
      } catch {
        sessionStorage.removeItem(STORED); // it has room for a few megabytes
      }
    }
  }
}
