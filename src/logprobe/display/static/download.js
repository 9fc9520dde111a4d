// What is on the screen, as a file. Both work without a server.

const PRISTINE_PAGE = document.documentElement.cloneNode(true);

function download(name, type, content) {
  const link = element("a", { href: URL.createObjectURL(new Blob([content], { type })), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  $("downloads").open = false;
}

/** `baseline` stands in the perplexity column of tokens that were not analyzed, and nowhere else. */
function tokensCsv(result, shows, baseline, guard) {
  const { start, end, token_id, logprob, rank, entropy_bits } = result.tokens;
  const quoted = (text) => `"${guard && /^(\s*[=+@-]|[\t\r])/.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const rows = ["text_id,token,token_id,start,end,analyzed,logprob,surprisal_bits,perplexity,rank,entropy_bits"];
  for (let i = 0; i < result.size; i++) {
    const text = result.textOf[i];
    const base = result.data.texts.start[text];
    const analyzed = logprob[i] !== null && shows(i);
    const scores = analyzed
      ? [logprob[i], -logprob[i] / Math.LN2, Math.exp(-logprob[i]), rank?.[i], entropy_bits?.[i]]
      : [null, null, baseline, null, null];
    const token = quoted(result.slice(start[i], end[i]));
    rows.push([text, token, token_id[i], start[i] - base, end[i] - base, analyzed, ...scores].join(","));
  }
  return `${rows.join("\n")}\n`;
}

function standalonePage(data, options) {
  const page = PRISTINE_PAGE.cloneNode(true);
  page.querySelector("#boot").textContent = JSON.stringify({ data, options }).replaceAll("<", "\\u003c");
  return `<!doctype html>\n${page.outerHTML}`;
}
