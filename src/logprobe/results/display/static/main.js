// A live page is given a server to talk to. A saved page is given its data, or the outline of a run that is served.

const { options, data, run, server } = BOOT;
for (const node of document.querySelectorAll(`[data-only=${server ? "saved" : "live"}]`)) node.hidden = true;
addEventListener("unhandledrejection", ({ reason }) => showError(reason.message));
const viewer = new Viewer(options);

if (server) {
  new Live(viewer, server);
  offerDownloads(viewer);
} else {
  const { settings, review, listing, versus } = data ?? run;
  const temperature = (settings.temperature ?? 1) !== 1 && `temperature ${settings.temperature}`;
  $("model-name").textContent = [settings.model, settings.dtype, temperature].filter(Boolean).join(" · ");
  if (review) drawReview(review);
  const source = run ? new ServedTexts(run) : await HeldTexts.open(data);
  viewer.offerRivals((versus ?? []).map((rival) => rival.model));
  if ((data ?? run).corrected && !versus) $("unit").value = "word";
  viewer.restore(options.controls ?? {});
  const dataSet = listing && new DataSet(source, viewer);
  offerDownloads(viewer, source, dataSet);
  if (dataSet) {
    await dataSet.update();
    if (dataSet.chosen === null) await dataSet.open(options.text ?? 0, undefined, { quietly: true });
  } else if (source.size) {
    viewer.show(new Result(source.text(0)));
  }
}
