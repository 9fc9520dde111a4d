// The sortable table of tokens.

const PAGE_ROWS = 25;

class TokenTable {
  constructor(onPick) {
    Object.assign(this, { onPick, sortedBy: "#", direction: 1, limit: PAGE_ROWS });
    $("more").onclick = () => {
      this.limit *= 4;
      this.draw();
    };
  }

  show(result, shows, look) {
    Object.assign(this, { result, shows, look });
    this.draw();
  }

  columns() {
    const { result, shows } = this;
    const { start, end, logprob, rank, entropy_bits, top_tokens } = result.tokens;
    const scored = (value) => (i) => (logprob[i] !== null && shows(i) ? value(i) : null);
    const twoDecimals = (value) => number(value, 2);
    return [
      { name: "#", value: (i) => i, format: count },
      { name: "Token", value: (i) => result.slice(start[i], end[i]), format: visible, words: true },
      { name: "Perplexity", value: scored((i) => Math.exp(-logprob[i])), format: (value) => number(value) },
      { name: "Probability", value: scored((i) => logprob[i]), format: percent },
      { name: "Surprisal", value: scored((i) => -logprob[i] / Math.LN2), format: twoDecimals },
      rank && { name: "Rank", value: scored((i) => rank[i]), format: count },
      entropy_bits && { name: "Entropy", value: scored((i) => entropy_bits[i]), format: twoDecimals },
      top_tokens && { name: "Likeliest", value: scored((i) => top_tokens[i][0]), format: visible, words: true },
    ].filter(Boolean);
  }

  draw() {
    const columns = this.columns();
    const keys = Array.from({ length: this.result.size }, (_, i) => i);
    const values = keys.map((columns.find((column) => column.name === this.sortedBy) ?? columns[0]).value);
    const compare = (a, b) => (a === null) - (b === null) || this.direction * ((a > b) - (a < b)); // nulls go last
    keys.sort((i, j) => compare(values[i], values[j]));
    const head = $("table").tHead;
    const focused = [...head.querySelectorAll("button")].indexOf(document.activeElement);
    head.replaceChildren(element("tr", {}, ...columns.map((column) => this.heading(column))));
    head.querySelectorAll("button")[focused]?.focus({ preventScroll: true });
    $("table").tBodies[0].replaceChildren(...keys.slice(0, this.limit).map((i) => this.row(i, columns)));
    $("more").hidden = keys.length <= this.limit;
  }

  heading({ name, words }) {
    const onclick = () => {
      this.direction = name === this.sortedBy ? -this.direction : words || name === "#" ? 1 : -1;
      this.sortedBy = name;
      this.draw();
    };
    const heading = element("th", { className: words ? "words" : "" }, element("button", { onclick }, name));
    if (name === this.sortedBy) heading.ariaSort = this.direction > 0 ? "ascending" : "descending";
    return heading;
  }

  row(i, columns) {
    const cells = columns.map(({ name, value, format, words }) => {
      const content = element("bdi", {}, value(i) === null ? "–" : format(value(i)));
      const colour = name === "Token" && this.look({ first: i, stop: i + 1 }, this.shows);
      if (colour) Object.assign(content, { className: "swatch" }).style.backgroundColor = colour;
      return element("td", { className: words ? "words" : "" }, content);
    });
    return element("tr", { onclick: () => this.onPick(i) }, ...cells);
  }
}
