// What is on the screen, as a file. A live page has no `source`, a page of one text no `dataSet`, and one of parts alone no `viewer`.

const PRISTINE_PAGE = document.documentElement.cloneNode(true);

function offerDownloads(viewer, source, dataSet) {
  $("downloads").hidden = Boolean(viewer);
  $("download-csv").hidden = !viewer;
  $("download-html").onclick = async () => {
    const { server, run, ...boot } = { ...BOOT, state: Object.fromEntries(state.values) };
    if (server) Object.assign(boot, { data: await packText(viewer.result.data), options: viewer.snapshot(), state: { ...boot.state, ...viewer.controls } });
    if (run) boot.data = (await source.held()).data;
    const page = PRISTINE_PAGE.cloneNode(true);
    page.querySelector("#boot").textContent = JSON.stringify(boot).replaceAll("<", "\\u003c");
    download(viewer ? "scores.html" : "result.html", "text/html", [`<!doctype html>\n${page.outerHTML}`]);
  };
  $("download-csv").onclick = async () => {
    const held = await source?.held();
    const { n, of } = viewer.result.pooled(viewer.shows);
    const partial = held?.data.cut ? [held.data.cut.tokens, held.data.cut.of] : of && [n, of];
    const ids = dataSet?.listing.ids.filter((id) => id < held.size) ?? [0];
    const own = dataSet?.columns.filter((column) => column.own || ["row", "column"].includes(column.name)) ?? [];
    const lines = [];
    for (const id of ids) {
      const result = dataSet ? new Result(held.text(id)) : viewer.result;
      if (dataSet) result.compareWith(result.data.versus[$("rival").selectedIndex]);
      const columns = csvColumns(result, id, dataSet ? (i) => result.selected(i, viewer.probability) : viewer.shows, viewer.options);
      if (partial) columns.partial = () => `only ${partial[0]} of ${partial[1]} tokens have scores here`;
      const theirs = own.map(({ name }) => held.column(name)[id]);
      if (!lines.length) lines.push(csvLine([...Object.keys(columns), ...own.map(({ name }) => (Object.hasOwn(columns, name) ? `input_${name}` : name))]));
      for (let i = 0; i < result.size; i++) lines.push(csvLine([...Object.values(columns).map((cell) => cell(i)), ...theirs]));
    }
    download(partial ? `tokens-partial-${partial.join("-of-")}.csv` : "tokens.csv", "text/csv", [lines.join("")]);
  };
  document.addEventListener("click", ({ target }) => target.closest("#downloads") || ($("downloads").open = false));
  document.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !$("downloads").open) return;
    $("downloads").open = false;
    $("downloads").firstElementChild.focus();
  });
}

function download(name, type, parts) {
  const link = element("a", { href: URL.createObjectURL(new Blob(parts, { type })), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  $("downloads").open = false;
}

/** For each column, its value at a token. A word's figures stand at its first token only, so that they add up. */
function csvColumns(result, id, shows, { baseline_perplexity: baseline }) {
  const { start, end, token_id, logprob, rank, entropy_bits, word } = result.tokens;
  const analyzed = (i) => logprob[i] !== null && shows(i);
  const scored = (value) => (i) => (analyzed(i) ? value(i) : null);
  const ofWord = (value) => (i) => {
    const cell = result.cellAt("word", i);
    return cell?.first === i ? value(cell) : null;
  };
  const { rival, data: { words, settings } } = result;
  let nWords = 0;
  const wordIndex = words.start.map((at, i) => (at === words.end[i] ? -1 : nWords++)); // an end marker is no word
  return {
    text_id: () => id,
    token: (i) => result.slice(start[i], end[i]),
    token_id: (i) => token_id[i],
    start: (i) => start[i],
    end: (i) => end[i],
    analyzed,
    logprob: scored((i) => logprob[i]),
    surprisal_bits: scored((i) => -logprob[i] / Math.LN2),
    perplexity: (i) => (analyzed(i) ? Math.exp(-logprob[i]) : baseline),
    rank: scored((i) => rank?.[i]),
    entropy_bits: scored((i) => entropy_bits?.[i]),
    piece: (i) => i - result.cellAt("token", i).first + 1,
    n_pieces: (i) => result.cellAt("token", i).stop - result.cellAt("token", i).first,
    word_index: (i) => wordIndex[word[i]] ?? -1,
    [result.corrected ? "word_surprisal_corrected_bits" : "word_surprisal_bits"]: ofWord((cell) => result.measure(cell, shows)?.bits),
    model: () => rival?.first.model ?? settings.model,
    temperature: () => settings.temperature ?? 1,
    bias: () => settings.bias,
    bias_scale: () => settings.bias_scale ?? 1,
    ...(rival && {
      other_model: () => rival.model,
      other_word_surprisal_bits: ofWord((cell) => result.rivalBits(cell)),
      other_word_delta_bits: ofWord((cell) => result.difference(cell)),
    }),
  };
}

const csvLine = (cells) => `${cells.map(csvCell).join(",")}\n`;

function csvCell(value) {
  if (typeof value === "number" && Math.abs(value) >= HUGE) return value * Infinity;
  if (typeof value !== "string") return value ?? "";
  return `"${wouldCall(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
}

/** Whether a spreadsheet would call a function or a program for the cell. files/writing/formula_cells.py has the same rule. */
function wouldCall(cell) {
  const bare = cell.replace(/[\x00-\x08\x0e-\x1f\ufeff]/g, "").trim();
  if (!/^[=+@＝＋＠－-]/.test(bare)) return false;
  const isLoose = /^[=＝]/.test(bare) && !bare.endsWith("="); // then a space may stand before the bracket
  return (
    /[^\p{L}\p{N}_\s.]\s*[\p{L}_][\p{L}\p{N}_.]*\(/u.test(bare) ||
    /(?<![a-z])(hyperlink|webservice|import(data|feed|html|range|xml)|image|dde|rtd|call|exec|register(\.id)?)\s*\(/i.test(bare) ||
    /['\]][\p{L}\p{N}_]*[!#][$\p{L}\p{N}_]/u.test(bare) ||
    (isLoose && /(?<![\p{L}\p{N}_.])[\p{L}_][\p{L}\p{N}_.]*\s*\(/u.test(bare)) ||
    /\|.*(\S!\S|['"]\s*!)/s.test(bare)
  );
}
