// Surprisal along the text. Where cells outnumber pixels, a bar is their mean and a thin line their maximum.

const AXIS_WIDTH = 54;
const TALLEST_BITS = 1000; // an impossible token costs infinitely many

function curveSteps(canvas, nCells) {
  const width = Math.max(1, canvas.clientWidth - AXIS_WIDTH);
  const bars = Math.max(1, Math.min(nCells, Math.floor(width / 3)));
  return { bars, step: width / bars, firstOf: (bar) => Math.ceil((bar * nCells) / bars) };
}

/** `exact` has each cell's surprisal, or null. With a `reach` they are differences, and that is the colours' range. */
function drawCurve(canvas, exact, stops, current, reach) {
  const bits = exact.map((value) => value && Math.max(-TALLEST_BITS, Math.min(value, TALLEST_BITS)));
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const theme = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const unit = reach ?? 4;
  const largest = bits.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), reach ?? 8);
  const top = Number((Math.ceil(largest / unit) * unit).toPrecision(3));
  const bottom = reach ? -top : 0;
  const y = (value) => height - 6 - ((value - bottom) / (top - bottom)) * (height - 14);

  Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  for (const level of [bottom, (top + bottom) / 2, top]) {
    pen.fillStyle = theme("--line");
    pen.fillRect(AXIS_WIDTH, Math.round(y(level)), width, 1);
    pen.fillStyle = theme("--muted");
    pen.fillText(level === top ? `${level} bits` : level, AXIS_WIDTH - 6, y(level));
  }

  const { bars, step, firstOf } = curveSteps(canvas, bits.length);
  const line = new Path2D();
  let joined = false;
  for (let bar = 0; bar < bars; bar++) {
    const values = bits.slice(firstOf(bar), firstOf(bar + 1)).filter((value) => value !== null);
    const x = AXIS_WIDTH + (bar + 0.5) * step;
    if (current !== null && current >= firstOf(bar) && current < firstOf(bar + 1)) {
      pen.fillStyle = theme("--accent");
      pen.fillRect(x - 1, 0, 2, height);
    }
    if (values.length) {
      const mean = values.reduce((sum, value) => sum + value) / values.length;
      const thickness = Math.min(18, step * 0.8);
      pen.fillStyle = theme("--line");
      pen.fillRect(x - 0.5, y(Math.max(...values)), 1, y(mean) - y(Math.max(...values)));
      pen.fillStyle = rgb(blend(stops, reach ? 0.5 + mean / reach / 2 : METRICS.surprisal.place({ bits: mean })));
      pen.fillRect(x - thickness / 2, y(mean) - 1, thickness, y(0) - y(mean) + 1);
      line[joined ? "lineTo" : "moveTo"](x, y(mean));
    }
    joined = values.length > 0;
  }
  Object.assign(pen, { strokeStyle: theme("--muted"), lineJoin: "round" });
  pen.stroke(line);
}

/** The most surprising of the cells under a pointer. */
function cellOnCurve(canvas, bits, event) {
  const { bars, step, firstOf } = curveSteps(canvas, bits.length);
  const bar = Math.min(bars - 1, Math.max(0, Math.floor((event.offsetX - AXIS_WIDTH) / step)));
  let best = firstOf(bar);
  for (let i = best; i < firstOf(bar + 1); i++) if (Math.abs(bits[i]) > Math.abs(bits[best])) best = i;
  return best;
}
