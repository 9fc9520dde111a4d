// What the user has chosen, as names and strings. It lives in the address, so it outlasts a reload and has a link.
// Controls, figures and downloads all derive from it, and nothing else keeps a choice.

class State {
  /** A downloaded page opens in the state that it was `saved` in, unless its address has one. */
  constructor(saved = {}) {
    Object.assign(this, { saved, defaults: new Map(), watchers: [] });
    this.read();
    addEventListener("popstate", () => {
      this.read();
      this.announce();
    });
  }

  read() {
    this.values = new URLSearchParams(location.hash ? location.hash.slice(1) : this.saved);
  }

  get(name) {
    return this.values.get(name) ?? this.defaults.get(name) ?? "";
  }

  /** Whether every name has that value. */
  has(values) {
    return Object.entries(values).every(([name, value]) => this.get(name) === String(value ?? ""));
  }

  /** Null takes a name out. Back undoes a change that is a `step`, together with those that came after it. */
  set(changes, { step = false } = {}) {
    if (this.has(changes)) return;
    for (const [name, value] of Object.entries(changes)) {
      if (value === null || String(value) === (this.defaults.get(name) ?? "")) this.values.delete(name);
      else this.values.set(name, value);
    }
    try {
      history[step ? "pushState" : "replaceState"](null, "", `#${String(this.values) || "&"}`); // an empty one would mean the saved state
    } catch {
      // A notebook's frame has no address, and a browser allows only so many changes a second.
    }
    this.announce();
  }

  /** Call `draw` now, and whenever one of the names has changed. The promise is that of the first call. */
  watch(names, draw) {
    let drawn;
    const watcher = () => {
      const now = JSON.stringify(names.map((name) => this.get(name)));
      if (now === drawn) return undefined;
      drawn = now;
      return draw();
    };
    this.watchers.push(watcher);
    return watcher();
  }

  announce() {
    for (const watcher of this.watchers) watcher();
  }

  /** Make a control show a name's value, and set it. What the control shows now is the default. */
  bind(name, control, event = "input") {
    this.defaults.set(name, controlValue(control));
    control.setAttribute("autocomplete", "off");
    control.addEventListener(event, () => this.set({ [name]: controlValue(control) }));
    this.watch([name], () => {
      if (control.type === "checkbox") control.checked = this.get(name) === "true";
      else if (control.value !== this.get(name)) control.value = this.get(name);
      if (control.selectedIndex < 0) control.value = this.defaults.get(name);
    });
    return control;
  }
}

const controlValue = (control) => String(control.type === "checkbox" ? control.checked : control.value);

const state = new State(BOOT.state);
