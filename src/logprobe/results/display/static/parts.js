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

  coloured({ pieces, label, context }) {
    const span = ([text, bits]) => {
      const made = element("span", { className: /^\s*\n\s*$/.test(text) ? "token break" : "token" }, text);
      made.title = bits === null ? "Not scored" : `${number(bits, 2)} bits`;
      made.dataset.bits = bits ?? "";
      return paintBits(made);
    };
    const before = context ? element("span", { className: "context" }, context) : null;
    const text = element("p", { className: "text block" }, before, ...pieces.map((piece) => (Array.isArray(piece) ? span(piece) : piece)));
    return element("div", {}, label ? element("p", { className: "muted" }, label) : null, text);
  },

  legend() {
    const key = element("div", { className: "legend" });
    const safe = element("label", {}, state.bind("safe", element("input", { type: "checkbox" })), "Color-blind safe");
    state.watch(["safe"], () => {
      key.replaceChildren("Surprisal, bits", colourScale(["0", "4", "8", "12", "16+"], paletteStops()));
      document.querySelectorAll("[data-bits]").forEach(paintBits);
    });
    return element("div", { className: "row" }, key, safe);
  },

  table({ name, title, noun, columns, cells, total, details, sets }) {
    name ??= `table${++nTables}`;
    const size = cells[0]?.length ?? 0;
    const source = {
      rows: (ids) => ids.map((id) => cells.map((column) => column[id])),
      column: (wanted) => cells[columns.findIndex((column) => column.name === wanted)],
    };
    const below = element("div", { className: "parts details", ariaLive: "polite" });
    const showDetails = () => details && below.replaceChildren(...drawParts(details[listing.chosen] ?? []));
    const open = (id) => {
      state.set({ [`${name}.open`]: id }, { step: true });
      below.scrollIntoView({ block: "nearest" });
    };
    const onChoose = sets ? (id) => choose(sets[id]) : details && open;
    const listing = new Listing(source, { name, noun, size, columns, onChoose, onList: showDetails, isPlain: !details });
    listing.start().then(() => state.watch([`${name}.open`], showDetails));
    if (title) listing.bar.prepend(element("h2", {}, title));
    const cut = size < total ? element("p", { className: "muted" }, `These are the first ${count(size)} of ${plural(total, noun)}. The exported table has them all.`) : null;
    const node = element("section", { className: "card parts" }, listing.bar, listing.problem, listing.frame, cut, details ? below : null);
    node.dataset.name = name;
    return node;
  },
};

function paintBits(span) {
  const { bits } = span.dataset;
  paint(span, bits === "" ? BOOT.options.gray : blend(paletteStops(), METRICS.surprisal.place({ bits })));
  return span;
}
