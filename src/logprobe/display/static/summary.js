// The figures above the text, and the legend.

function maskingLine(probability, analyzed, total) {
  return `MLM probability: ${probability.toFixed(2)} (${count(analyzed)}/${count(total)} tokens analyzed)`;
}

/** `uneven` says why the shown tokens are not a fair sample, if they are not. */
function drawSummary(result, shows, { probability, uneven, busy }) {
  const { settings, random_masking: random } = result.data;
  const { n, perplexity } = result.pooled(shows);
  // The pooled figures that came with the data hold only while exactly their tokens are shown.
  const summary = result.data.summary?.n_scored === n ? result.data.summary : {};
  const isUneven = uneven && n < result.size;
  const range = ({ perplexity_low: low, perplexity_high: high }) =>
    low && high > low ? `95%: ${number(low)} to ${number(high)}` : null;
  const figure = (label, value, detail = null) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, value, detail && element("small", {}, detail)));

  const name = !result.masked ? "Perplexity" : settings.method === "random" ? "Random-masking perplexity" : "Pseudo-perplexity";
  const figures = [figure(busy && !summary.n_scored ? `${name} so far` : name, number(perplexity), isUneven ? "not representative" : range(summary))];
  if (random?.mask_probability === probability) figures.push(figure("Random-masking perplexity", number(random.perplexity ?? Infinity)));
  else if (result.masked && busy) figures.push(figure("Random-masking perplexity", "…"));
  if (summary.bits_per_byte) figures.push(figure("Bits per byte", number(summary.bits_per_byte, 3)));
  if (result.rival) {
    const { delta_bits_per_byte: delta, ci_low: low, ci_high: high } = result.rival;
    figures.push(figure("Change with the other model", signed(delta ?? Infinity), low === null ? null : `95%: ${signed(low)} to ${signed(high)}`));
  }
  if ("top1_accuracy" in summary && n) figures.push(figure("Likeliest token", `${number(100 * summary.top1_accuracy, 0)}%`));
  if (result.data.texts.start.length > 1) figures.push(figure("Texts", count(result.data.texts.start.length)));
  figures.push(figure("Tokens", count(result.size)));
  $("figures").replaceChildren(...figures);

  const notes = [
    result.masked && maskingLine(probability, n, result.size),
    isUneven && `${uneven}, so the figure is not representative of the whole text.`,
    result.data.n_unknown && `The tokenizer has no token for ${count(result.data.n_unknown)} of the text's parts, which makes scores too good.`,
    settings.bias && `The head's ${settings.bias} bias is scaled by ${settings.bias_scale}.`,
    result.written !== undefined && "The model wrote the underlined text.",
    !result.data.review && result.rival?.sentence,
    result.data.note,
  ];
  $("notes").replaceChildren(...notes.filter(Boolean).map((note) => element("span", {}, note)));
}

function drawLegend({ title, ticks }, stops, gray) {
  const scale = element("div", { className: "scale" }, ...ticks.map((tick) => element("span", {}, tick)));
  scale.style.background = `linear-gradient(90deg, ${stops.map(rgb).join(", ")})`;
  const swatch = gray && element("span", { className: "swatch" }, "Not analyzed");
  if (swatch) swatch.style.backgroundColor = gray;
  $("legend").replaceChildren(title, scale, swatch || "");
}
