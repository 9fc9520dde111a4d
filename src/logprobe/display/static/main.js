// A live page is given a server to talk to. A saved page is given its data.

const { options, data, server } = JSON.parse($("boot").textContent);
for (const node of document.querySelectorAll(`[data-only=${server ? "saved" : "live"}]`)) node.hidden = true;
const viewer = new Viewer(options);
if (server) {
  new Live(viewer, server);
} else {
  const { model, dtype, temperature } = data.settings;
  $("model-name").textContent = `${model} · ${dtype}${temperature === 1 ? "" : ` · temperature ${temperature}`}`;
  if (data.review) drawReview(data.review);
  viewer.show(new Result(data));
}
