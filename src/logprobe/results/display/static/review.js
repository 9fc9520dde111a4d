// A comparison's verdict and tables, above its coloured text.

const TONES = { worse: "bad", FAILED: "bad", better: "good", passed: "good" };

function drawReview({ verdicts, tables }) {
  const verdict = ([word, sentence]) =>
    element("p", { className: `verdict ${TONES[word] ?? ""}` }, element("b", {}, word), sentence);
  const table = ({ title, columns, data }) => {
    const kind = (i) => (["model", "group", "verdict", "text"].includes(columns[i]) ? "words" : "");
    const entry = (tag, cell, i) => {
      const made = element(tag, { className: kind(i) }, element("bdi", {}, cell));
      made.dataset.label = columns[i];
      return made;
    };
    const row = (tag, cells) => element("tr", {}, ...cells.map((cell, i) => entry(tag, cell, i)));
    const body = element("tbody", {}, ...data.map((cells) => row("td", cells)));
    const grid = element("table", {}, element("thead", {}, row("th", columns)), body);
    return element("div", {}, element("h2", {}, title), element("div", { className: "scroll" }, grid));
  };
  $("review").replaceChildren(...verdicts.map(verdict), ...tables.map(table));
  $("review").hidden = false;
}
