// Where saved scores come from: the page itself, or a server. Both give rows, whole columns, and one text's data.

const TOKEN = new URLSearchParams(location.search).get("token");

/** The server's answer, or an error with a message for the user. */
async function ask(route, init = {}) {
  const headers = { "Content-Type": "application/json", ...(TOKEN && { Authorization: `Bearer ${TOKEN}` }) };
  const response = await fetch(`api/${route}`, { ...init, headers }).catch(() => Promise.reject(new Error(NO_SERVER)));
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

class ServedTexts {
  constructor(data) {
    this.data = data;
  }

  async get(route, query) {
    return (await ask(`${route}?${new URLSearchParams({ ...query, run: this.data.id })}`)).json();
  }

  rows(ids) {
    return this.get("rows", { ids });
  }

  column(name) {
    return this.get("column", { name });
  }

  text(id) {
    return this.get("text", { id });
  }

  async held() {
    return HeldTexts.open(await this.get("export"));
  }
}

class HeldTexts {
  static async open(data) {
    return new HeldTexts(data, await convertColumns(data.numbers, unpackNumbers), await unpackJson(data.rest));
  }

  constructor(data, tables, rest) {
    Object.assign(this, { data, tables, ...rest, size: tables.texts.start.length, unit: utf16Offsets(data.string) });
    this.firstToken = runningTotals(tables.texts.n_tokens);
    this.firstWord = runningTotals(tables.texts.n_words);
    this.firstAlternative = runningTotals(tables.tokens.n_top ?? []);
  }

  /** A text's first offset in the joined string, and the one after its last. */
  bounds(id) {
    const { start } = this.tables.texts;
    return [start[id], (start[id + 1] ?? this.data.length + 1) - 1];
  }

  string(id) {
    return this.data.string.slice(...this.bounds(id).map(this.unit));
  }

  rows(ids) {
    return ids.map((id) => this.data.listing.columns.map(({ name }) => (name === "text" ? this.string(id) : this.cells[name][id])));
  }

  column(name) {
    return name === "text" ? Array.from({ length: this.size }, (_, id) => this.string(id)) : this.cells[name];
  }

  text(id) {
    const { data, tables } = this;
    const [base, end] = this.bounds(id);
    const origin = { start: base, end: base, word: this.firstWord[id] };
    const part = (table, first) => {
      const own = (name) => Array.from(table[name].subarray(first[id], first[id + 1]), (value) => nullable(value - (origin[name] ?? 0)));
      return Object.fromEntries(Object.keys(table).map((name) => [name, own(name)]));
    };
    const tokens = part(tables.tokens, this.firstToken);
    if (tokens.n_top) {
      const starts = this.firstAlternative.subarray(this.firstToken[id]);
      const rows = (column, convert) =>
        tokens.n_top.map((n, i) => {
          const row = [];
          for (let at = starts[i]; at < starts[i] + n; at++) row.push(convert(column[at]));
          return row;
        });
      tokens.top_tokens = rows(tables.top.top_label, (label) => this.labels[label]);
      tokens.top_logprobs = rows(tables.top.top_logprob, nullable);
    }
    const { start, text } = this.contexts;
    const [first, stop] = [base, end + 1].map((offset) => firstWhere(start.length, (i) => start[i] >= offset));
    return {
      ...(data.listing ? { settings: data.settings } : data),
      ...{ string: this.string(id), length: end - base, tokens, words: part(tables.words, this.firstWord) },
      contexts: { start: start.slice(first, stop).map((offset) => offset - base), text: text.slice(first, stop) },
      media: { shown: this.media.index.filter((_, i) => this.media.text[i] === id).map((index) => this.media.shown[index]) },
      versus: (data.versus ?? []).map((figures, i) => ({ ...figures, logprob: part(tables[`versus ${i}`], this.firstWord).rival })),
      cutFrom: id === this.size - 1 ? data.cut?.last : undefined,
    };
  }

  held() {
    return this;
  }
}

const nullable = (value) => (Number.isNaN(value) ? null : value);

function runningTotals(counts) {
  const totals = new Float64Array(counts.length + 1);
  counts.forEach((n, i) => (totals[i + 1] = totals[i] + n));
  return totals;
}
