// A live page is given a server to talk to. A saved page is given its parts, and any scores or the outline of served ones.

const { title, parts = [], options, data, run, server } = BOOT;
for (const node of document.querySelectorAll(`[data-only=${server ? "saved" : "live"}]`)) node.hidden = true;
addEventListener("unhandledrejection", ({ reason }) => showError(reason.message));
$("title").textContent = title ?? "";
$("parts").append(...drawParts(parts));

if (server) {
  const viewer = new Viewer(options);
  new Live(viewer, server);
  offerDownloads(viewer);
} else if (data ?? run) {
  const viewer = new Viewer(options);
  const { settings, listing, versus, corrected } = data ?? run;
  const temperature = (settings.temperature ?? 1) !== 1 && `temperature ${settings.temperature}`;
  $("model-name").textContent = [settings.model, settings.dtype, temperature].filter(Boolean).join(" · ");
  const source = run ? new ServedTexts(run) : await HeldTexts.open(data);
  viewer.offerRivals((versus ?? []).map((rival) => rival.model));
  if (corrected && !versus) $("unit").value = "word";
  viewer.follow();
  const dataSet = listing && new DataSet(source, viewer);
  offerDownloads(viewer, source, dataSet);
  if (dataSet) await dataSet.start();
  else if (source.size) viewer.show(new Result(source.text(0)));
  if (source.size === 1) state.watch(["texts.at"], () => viewer.goToPlace());
} else {
  offerDownloads();
}
