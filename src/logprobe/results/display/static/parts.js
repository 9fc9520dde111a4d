// The parts that results combine. report.py makes their data, and says what each is for.

let nTables = 0;

const drawParts = (parts) => parts.map((part) => PARTS[part.part](part));
const paletteStops = () => BOOT.options.palettes[state.get("safe") === "true" ? "colorblind" : "classic"];

/** Set the state, and bring into sight the first thing that the change is about. */
function choose(changes) {
  state.set(changes, { step: true });
  const [name] = Object.keys(changes);
  const shown = [...document.querySelectorAll("[data-name]")].filter((node) => node.offsetParent);
  shown.find((node) => name.startsWith(node.dataset.name))?.scrollIntoView({ block: "nearest" });
}

const PARTS = {
  heading: ({ text, level }) => element(`h${level}`, {}, text),
  paragraph: ({ text }) => element("p", {}, text),
  verdict: ({ headline, sentence, tone }) => element("p", { className: `verdict ${tone}` }, element("b", {}, headline), " ", sentence),
  facts: ({ lines }) => element("dl", { className: "facts card" }, ...lines.flatMap(([label, value]) => [element("dt", {}, label), element("dd", {}, value)])),
  tokens: ({ label, tokens }) => element("p", {}, label, ...tokens.map((token) => element("bdi", { className: "chip" }, visible(token)))),
  chart: drawChart,

  picture({ alt, wide, narrow, least }) {
    return element("picture", {}, element("source", { media: `(max-width: ${least}px)`, srcset: narrow }), element("img", { alt, src: wide }));
  },

  choice({ name, label, options }) {
    return element("label", {}, label, state.bind(name, element("select", {}, ...options.map((option) => new Option(option, option)))));
  },

  /** An answer whose sentences can be chosen, beside its sources, which light up by what they are worth to that one. */
  sources({ sentences, sources, measure }) {
    const pick = (i) => state.set({ sentence: i }, { step: true });
    const buttons = sentences.map(({ text, supported }, i) => {
      const className = supported === false ? "sentence unsupported" : "sentence";
      const button = element("span", { className, role: "button", tabIndex: 0, onclick: () => pick(i) }, text);
      button.addEventListener("keydown", ({ key }) => key === "Enter" && pick(i));
      return button;
    });
    const boxes = sources.map((text) => element("p", { className: "source block" }, element("small"), text));
    const list = element("div", { className: "parts sources", tabIndex: 0, ariaLabel: "Sources" }, ...boxes);
    const finding = element("p", { className: "muted" });
    state.watch(["sentence"], () => {
      const chosen = sentences[state.get("sentence")] ? Number(state.get("sentence")) : 0;
      const { need, alone, source, finding: words } = sentences[chosen];
      const worth = need.map((bits, i) => Math.max(0, bits ?? 0, alone[i] ?? 0));
      buttons.forEach((button, i) => (button.ariaPressed = i === chosen));
      boxes.forEach((box, i) => {
        box.firstChild.textContent = `Source ${i}: ${measure} ${number(need[i], 1)} bits, saves ${number(alone[i], 1)} alone`;
        box.style.setProperty("--share", `${sentences[chosen].supported ? (45 * worth[i]) / Math.max(1, ...worth) : 0}%`);
      });
      finding.textContent = words;
      requestAnimationFrame(() => boxes[source] && (list.scrollTop = boxes[source].offsetTop - list.clientHeight / 3));
    });
    const answer = element("p", { className: "text block" }, ...buttons.flatMap((button) => [button, " "]));
    return element("div", { className: "side-by-side" }, element("div", { className: "parts" }, answer, finding), list);
  },

  /** Its parts are drawn when they are first shown. */
  group({ parts, when, side_by_side: isRow }) {
    const node = element("div", { className: isRow ? "side-by-side" : "parts" });
    const draw = () => {
      node.hidden = !state.has(when);
      if (!node.hidden && !node.firstChild) node.append(...drawParts(parts));
    };
    if (Object.keys(when).length) state.watch(Object.keys(when), draw);
    else draw();
    return node;
  },

  coloured({ pieces, label, context, reach }) {
    const span = ([text, bits]) => {
      const made = element("span", { className: /^\s*\n\s*$/.test(text) ? "token break" : "token" }, text);
      made.title = bits === null ? "Not scored" : reach ? `${signed(bits, 3)} nats` : `${number(bits, 2)} bits`;
      if (reach && bits !== null) {
        paint(made, blend(DIVERGING, 0.5 + bits / reach / 2));
        return made;
      }
      made.dataset.bits = bits ?? "";
      return paintBits(made);
    };
    const before = context ? element("span", { className: "context" }, context) : null;
    const text = element("p", { className: "text block" }, before, ...pieces.map((piece) => (Array.isArray(piece) ? span(piece) : piece)));
    return element("div", {}, label ? element("p", { className: "muted" }, label) : null, text);
  },

  legend({ title, reach }) {
    if (reach) return element("div", { className: "legend" }, title, colourScale([signed(-reach), "0", signed(reach)], DIVERGING));
    const key = element("div", { className: "legend" });
    const safe = element("label", {}, state.bind("safe", element("input", { type: "checkbox" })), "Color-blind safe");
    state.watch(["safe"], () => {
      key.replaceChildren(title, colourScale(["0", "4", "8", "12", "16+"], paletteStops()));
      document.querySelectorAll("[data-bits]").forEach(paintBits);
    });
    return element("div", { className: "row" }, key, safe);
  },

  table({ name, title, noun, columns, cells, total, details, sets, tally }) {
    name ??= `table${++nTables}`;
    const size = cells[0]?.length ?? 0;
    const source = {
      rows: (ids) => ids.map((id) => cells.map((column) => column[id])),
      column: (wanted) => cells[columns.findIndex((column) => column.name === wanted)],
    };
    const below = element("div", { className: "parts details", ariaLive: "polite" });
    const showDetails = () => details && below.replaceChildren(...drawParts(details[listing.chosen] ?? []));
    const open = (id) => {
      state.set({ [`${name}.open`]: id, sentence: null }, { step: true });
      below.scrollIntoView({ block: "nearest" });
    };
    const onChoose = sets ? (id) => choose(sets[id]) : details && open;
    const onList = (ids) => {
      if (tally && size === total) listing.status.append(tallied(source.column(tally), ids));
      showDetails();
    };
    const listing = new Listing(source, { name, noun, size, columns, onChoose, onList, isPlain: !details });
    listing.start().then(() => state.watch([`${name}.open`], showDetails));
    if (title) listing.bar.prepend(element("h2", {}, title));
    const cut = size < total ? element("p", { className: "muted" }, `These are the first ${count(size)} of ${plural(total, noun)}. The exported table has them all.`) : null;
    const node = element("section", { className: "card parts" }, listing.bar, listing.problem, listing.frame, cut, details ? below : null);
    node.dataset.name = name;
    return node;
  },
};

/** How many of the listed rows have each label. */
function tallied(labels, ids) {
  const counts = new Map();
  for (const id of ids) counts.set(labels[id], (counts.get(labels[id]) ?? 0) + 1);
  return ids.length ? `: ${Array.from(counts, ([label, n]) => `${count(n)} ${label}`).join(", ")}` : "";
}

function paintBits(span) {
  const { bits } = span.dataset;
  paint(span, bits === "" ? BOOT.options.gray : blend(paletteStops(), METRICS.surprisal.place({ bits })));
  return span;
}
