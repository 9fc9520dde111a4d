// Scores as the page holds them. A cell is what gets one colour: a token, the byte pieces of a character, or a word.

class Result {
  constructor(data) {
    this.data = data;
    this.tokens = data.tokens;
    this.size = data.tokens.start.length;
    this.masked = data.settings.kind === "masked";
    this.unit = utf16Offsets(data.string);
    this.cellsByUnit = {};
    this.textOf = [];
    data.texts.n_tokens.forEach((n, text) => {
      for (let i = 0; i < n; i++) this.textOf.push(text);
    });
  }

  slice(start, end) {
    return this.data.string.slice(this.unit(start), this.unit(end));
  }

  cells(unit) {
    return (this.cellsByUnit[unit] ??= unit === "word" ? this.wordCells() : this.tokenCells());
  }

  tokenCells() {
    const { start, end } = this.tokens;
    const cells = [];
    for (let i = 0; i < this.size; i++) {
      const last = cells.at(-1);
      if (last && start[i] < last.end) Object.assign(last, { end: Math.max(last.end, end[i]), stop: i + 1 });
      else cells.push({ start: start[i], end: end[i], first: i, stop: i + 1 });
    }
    return cells;
  }

  wordCells() {
    const { start, end } = this.data.words;
    const cells = [];
    this.tokens.word.forEach((word, i) => {
      if (word < 0) return; // its text has no word, as an empty reply has none
      if (i > 0 && word === this.tokens.word[i - 1]) cells.at(-1).stop = i + 1;
      else cells.push({ start: start[word], end: end[word], first: i, stop: i + 1 });
    });
    return cells;
  }

  /** Whether token i is among the first ⌈p·n⌉ of its text's order. Without an order, every token is. */
  selected(i, probability) {
    if (!this.tokens.order) return true;
    const n = this.data.texts.n_tokens[this.textOf[i]];
    return this.tokens.order[i] < Math.max(1, Math.ceil(Number((probability * n).toFixed(9))));
  }

  /** A cell's figures, or null unless all of its tokens are scored and shown. */
  measure(cell, shows) {
    const { logprob, rank, entropy_bits } = this.tokens;
    let total = 0;
    let worst = 1;
    for (let i = cell.first; i < cell.stop; i++) {
      if (logprob[i] === null || !shows(i)) return null;
      total += logprob[i];
      if (rank) worst = Math.max(worst, rank[i]);
    }
    const entropy = entropy_bits ? entropy_bits[cell.first] : null;
    return { logprob: total, bits: -total / Math.LN2, rank: rank ? worst : null, entropy };
  }

  /** The count and perplexity of the tokens that are scored and shown. No other token enters a figure. */
  pooled(shows, first = 0, stop = this.size) {
    let n = 0;
    let total = 0;
    for (let i = first; i < stop; i++) {
      if (this.tokens.logprob[i] !== null && shows(i)) {
        n += 1;
        total += this.tokens.logprob[i];
      }
    }
    return { n, perplexity: n ? Math.exp(-total / n) : null };
  }

  /** Take up another model's scores of the same words, or none. Words are what any two tokenizers have in common. */
  compareWith(rival) {
    this.rival = rival;
    this.differences = [];
    for (const cell of rival ? this.cells("word") : []) {
      const word = this.tokens.word[cell.first];
      const own = this.measure(cell, () => true);
      if (own && rival.logprob[word] !== null) this.differences[word] = (own.logprob - rival.logprob[word]) / Math.LN2;
    }
    // The scale fits the models: a quantised copy differs by hundredths of a bit, and another model by several.
    const sizes = Object.values(this.differences).map(Math.abs).sort((a, b) => a - b);
    this.reach = Math.max(0.01, Number((sizes[Math.floor(0.95 * sizes.length)] ?? 1).toPrecision(1)));
  }

  /** How many more bits the other model needs for a cell's word, or null. */
  difference(cell) {
    return this.differences?.[this.tokens.word[cell.first]] ?? null;
  }

  fill({ index, ...columns }) {
    for (const name of ["logprob", "entropy_bits", "rank", "top_tokens", "top_logprobs"]) {
      index.forEach((token, i) => (this.tokens[name][token] = columns[name][i]));
    }
  }
}

/** Python counts characters, and JavaScript counts an emoji twice. */
function utf16Offsets(string) {
  if (!/[\ud800-\udbff]/.test(string)) return (offset) => offset;
  const offsets = [0];
  for (const character of string) offsets.push(offsets.at(-1) + character.length);
  return (offset) => offsets[offset];
}

/** The first of `length` indices at which `reached` holds, given that it goes on holding. */
function firstWhere(length, reached) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
