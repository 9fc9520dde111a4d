// How a column's values are spread over the texts that are listed.

const BINS = 30;

/** `onPick(condition)` is given the filter that leaves just one bar's texts. `say` prints a value. */
function drawHistogram(numbers, onPick, say = figure) {
  const values = Float64Array.from(numbers.filter((value) => value !== null && Math.abs(value) < HUGE)).sort();
  const [low, high] = [values[0], values.at(-1)];
  const isLog = low > 0 && high > 50 * low;
  const at = (share) => (isLog ? low * (high / low) ** share : low + (high - low) * share);
  const inner = Array.from({ length: BINS - 1 }, (_, i) => Number(at((i + 1) / BINS).toPrecision(4)));
  const edges = values.length ? [low, ...new Set(inner.filter((edge) => edge > low && edge < high))] : [];
  const firsts = [...edges.map((edge) => firstWhere(values.length, (i) => values[i] >= edge)), values.length];
  const sizes = edges.map((_, i) => firsts[i + 1] - firsts[i]);
  const bars = edges.map((edge, i) => {
    const condition = `>=${edge} ${i + 1 < edges.length ? `<${edges[i + 1]}` : `<=${high}`}`;
    const title = `${plural(sizes[i], "text")} from ${say(edge)} to ${say(edges[i + 1] ?? high)}`;
    const bar = element("button", { title, ariaLabel: title, disabled: !sizes[i], tabIndex: -1, onclick: () => onPick(condition) });
    bar.style.setProperty("--share", sizes[i] ? `max(2px, ${(100 * sizes[i]) / Math.max(...sizes)}%)` : "0px");
    return bar;
  });
  $("bars").replaceChildren(...bars);
  const left = numbers.length - values.length;
  const remarks = [isLog && "log scale", bars.length && `tallest: ${count(Math.max(...sizes))}`, left && `${count(left)} without a finite value`];
  const labels = [say(low ?? null), remarks.filter(Boolean).join(" · "), say(high ?? null)];
  $("bar-labels").replaceChildren(...labels.map((label) => element("span", {}, label)));
}
