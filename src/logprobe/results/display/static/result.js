// Scores as the page holds them. A cell is what gets one colour: a token, the byte pieces of a character, or a word.
// Among words, an end marker is a cell of its own, of no width.
// Its `lead` is the token whose alternatives and entropy are the cell's own.

const LETTER = /[\p{L}\p{N}]/u;

class Result {
  constructor(data) {
    this.data = data;
    this.tokens = data.tokens;
    this.size = data.tokens.start.length;
    this.masked = data.settings.kind === "masked";
    this.unit = utf16Offsets(data.string);
    this.corrected = Boolean(data.words.logprob_corrected);
    this.cellsByUnit = {};
    data.versus ??= [];
  }

  slice(start, end) {
    return this.data.string.slice(this.unit(start), this.unit(end));
  }

  /** A `unit` is "word", "token", or "piece" for each token alone, even part of a character. */
  cells(unit) {
    return (this.cellsByUnit[unit] ??= this[`${unit}Cells`]());
  }

  cellAt(unit, token) {
    const cells = this.cells(unit);
    return cells[firstWhere(cells.length, (i) => cells[i].stop > token)];
  }

  pieceCells() {
    return this.tokens.start.map((start, i) => ({ start, end: this.tokens.end[i], first: i, lead: i, stop: i + 1 }));
  }

  tokenCells() {
    const { start, end } = this.tokens;
    const cells = [];
    for (let i = 0; i < this.size; i++) {
      const last = cells.at(-1);
      if (last && start[i] < last.end) Object.assign(last, { end: Math.max(last.end, end[i]), stop: i + 1 });
      else cells.push({ start: start[i], end: end[i], first: i, lead: i, stop: i + 1 });
    }
    return cells;
  }

  wordCells() {
    const { start, end } = this.data.words;
    const cells = [];
    this.tokens.word.forEach((word, i) => {
      if (word < 0) return; // its text has no word, as an empty reply has none
      if (i > 0 && word === this.tokens.word[i - 1]) cells.at(-1).stop = i + 1;
      else cells.push({ start: start[word], end: end[word], first: i, stop: i + 1, word });
    });
    // The line break or the quotation mark before a word counts toward it, but is not the word.
    for (const cell of cells) cell.lead = this.firstWith(cell, LETTER) ?? this.firstWith(cell, /\S/) ?? cell.first;
    return cells;
  }

  firstWith(cell, pattern) {
    const { start, end } = this.tokens;
    for (let i = cell.first; i < cell.stop; i++) if (pattern.test(this.slice(start[i], end[i]))) return i;
    return null;
  }

  /** A cell's text as it is shown by itself. An end marker has none. */
  name(typed) {
    return visible(typed) || (this.data.settings.chat ? "end of turn" : "end of text");
  }

  /** An alternative as it is shown. */
  label(token) {
    return this.data.markers?.[token] === true ? "end of text" : this.name(token);
  }

  isEnd(cell) {
    const { start, end } = this.data.words;
    const word = this.tokens.word[cell.first];
    return word >= 0 && start[word] === end[word];
  }

  overlaps(cell, ranges) {
    return ranges.some(([start, end]) => this.unit(cell.end) > start && this.unit(cell.start) < end);
  }

  isWritten(cell) {
    return this.overlaps(cell, this.data.written ?? []);
  }

  /** Whether the cell has any of what is searched for. */
  isFound(cell) {
    const { string, sought } = this.data;
    this.found ??= sought ? Array.from(string.matchAll(sought), (match) => [match.index, match.index + match[0].length]) : [];
    return this.overlaps(cell, this.found);
  }

  /** Whether token i is among the first ⌈p·n⌉ of the text's order. Without an order, every token is. */
  selected(i, probability) {
    if (!this.tokens.order) return true;
    return this.tokens.order[i] < Math.max(1, Math.ceil(Number((probability * this.size).toFixed(9))));
  }

  /** A cell's figures, or null unless all of its tokens are scored and shown. */
  measure(cell, shows) {
    const { logprob, rank, entropy_bits } = this.tokens;
    let total = 0;
    let worst = 1;
    for (let i = cell.first; i < cell.stop; i++) {
      if (logprob[i] === null || !shows(i)) return null;
      total += logprob[i];
      if (rank && i >= cell.lead) worst = Math.max(worst, rank[i]);
    }
    const isCorrected = this.corrected && "word" in cell;
    if (isCorrected) total = this.data.words.logprob_corrected[cell.word];
    if (total === null) return null;
    const entropy = entropy_bits?.[cell.lead] ?? null;
    return { logprob: total, bits: 0 - total / Math.LN2, rank: rank ? worst : null, entropy, isCorrected };
  }

  /**
   * The count and perplexity of the tokens that are scored and shown. No other token enters a figure.
   * If the work was stopped or the text cut short, `of` is how many there should have been.
   */
  pooled(shows) {
    let [n, wanted, total] = [0, 0, 0];
    this.tokens.logprob.forEach((logprob, i) => {
      if (!shows(i)) return;
      wanted += 1;
      if (logprob === null) return;
      n += 1;
      total += logprob;
    });
    let of = this.data.unfinished && n < wanted ? wanted : null;
    if (this.data.cutFrom > this.size) of = this.data.cutFrom;
    return { n, of, perplexity: n ? Math.exp(-total / n) : null };
  }

  /** Take up another model's scores of the same words, or none. Words are what any two tokenizers have in common. */
  compareWith(rival) {
    this.rival = rival;
    this.differences = [];
    for (const cell of rival ? this.cells("word") : []) {
      const word = this.tokens.word[cell.first];
      const own = this.measure(cell, () => true);
      if (own && rival.logprob[word] !== null) this.differences[word] = nullable(this.rivalBits(cell) - own.bits);
    }
    // The scale fits the models: a quantised copy differs by hundredths of a bit, and another model by several.
    // A saved comparison brings one scale for all its texts.
    const sizes = this.differences.filter(Number.isFinite).map(Math.abs).sort((a, b) => a - b);
    this.reach = rival?.reach ?? Math.max(0.01, Number((sizes[Math.floor(0.95 * sizes.length)] ?? 1).toPrecision(1)));
  }

  /** How many more bits the other model needs for a cell's word, or null. */
  difference(cell) {
    return this.differences?.[this.tokens.word[cell.first]] ?? null;
  }

  rivalBits(cell) {
    const logprob = this.rival?.logprob[this.tokens.word[cell.first]] ?? null;
    return logprob === null ? null : 0 - logprob / Math.LN2;
  }

  fill({ index, computed, ...columns }) {
    for (const name of Object.keys(columns)) {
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
