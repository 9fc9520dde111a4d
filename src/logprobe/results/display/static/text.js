// The coloured text. Only blocks near the screen get an element for each cell; the others stay plain text.

const BLOCK_CELLS = 250; // a block ends at the first line break after this many cells…
const LONGEST_BLOCK = 1500; // …or, in a paragraph without end, before a space after this many

class TextView {
  /** `look(cell)` gives a colour, or null for a cell whose score is on its way. */
  constructor(container, result, cells, shows, look) {
    Object.assign(this, { container, result, cells, shows, look, spans: new Map() });
    this.blocks = this.cut();
    const charactersALine = Math.max(20, container.clientWidth / 8.5);
    for (const block of this.blocks) {
      const text = result.slice(block.start, block.end);
      const lines = text.split("\n").reduce((sum, line) => sum + Math.ceil((line.length || 1) / charactersALine), 0);
      block.node = element("div", { className: "block far" }, ...block.before, text);
      block.node.style.containIntrinsicBlockSize = `auto ${lines * 1.85}em`;
    }
    container.classList.toggle("turns", Boolean(result.data.settings.chat));
    container.replaceChildren(...this.blocks.map((block) => block.node));
    const byNode = new Map(this.blocks.map((block) => [block.node, block]));
    const draw = (entries) => entries.forEach((entry) => entry.isIntersecting && this.draw(byNode.get(entry.target)));
    this.observer = new IntersectionObserver(draw, { root: container, rootMargin: "600px" });
    for (const block of this.blocks) this.observer.observe(block.node);
    this.draw(this.blocks[0]);
  }

  /** A block also begins wherever a context stands before the text, as it does before each turn. */
  cut() {
    const blocks = [{ first: 0, start: 0, before: [] }];
    const { start: places, text: contexts } = this.result.data.contexts;
    let next = 0;
    for (let i = 0; i <= this.cells.length; i++) {
      for (; next < places.length && places[next] <= (this.cells[i]?.start ?? Infinity); next++) {
        if (places[next] > 0) blocks.push({ first: i, start: places[next], before: [] });
        blocks.at(-1).before.push(element("span", { className: "context", title: "Context: read, but not scored" }, contexts[next]));
      }
      const size = i - blocks.at(-1).first;
      if (size < BLOCK_CELLS || i === this.cells.length) continue;
      const { start } = this.cells[i];
      const around = this.result.slice(Math.max(0, start - 1), start + 1);
      if (around[0] === "\n" || (size >= LONGEST_BLOCK && around.includes(" ")) || size >= 2 * LONGEST_BLOCK) {
        blocks.push({ first: i, start, before: [] });
      }
    }
    const after = { first: this.cells.length, start: this.result.data.length };
    return blocks.map((block, i) => ({ ...block, stop: (blocks[i + 1] ?? after).first, end: (blocks[i + 1] ?? after).start }));
  }

  draw(block) {
    if (block.drawn) return;
    block.drawn = true;
    this.observer.unobserve(block.node);
    const { result } = this;
    const parts = new DocumentFragment();
    let at = block.start;
    for (let i = block.first; i < block.stop; i++) {
      const cell = this.cells[i];
      if (cell.start > at) parts.append(result.slice(at, cell.start));
      const span = element("span", { className: "token", textContent: result.slice(cell.start, cell.end) });
      if (/^\s*\n\s*$/.test(span.textContent)) span.classList.add("break");
      if (result.isWritten(cell)) span.classList.add("written");
      if (result.isFound(cell)) span.classList.add("found");
      span.dataset.cell = i;
      this.spans.set(i, span);
      this.paint(i, span);
      parts.append(span);
      at = cell.end;
    }
    parts.append(result.slice(at, block.end));
    block.node.replaceChildren(...block.before, parts);
  }

  paint(index, span) {
    const colour = this.look(this.cells[index], this.shows);
    span.classList.toggle("pending", colour === null);
    paint(span, colour);
  }

  /** Write a figure under each context, for the cells between it and the next. */
  labelTurns(figureOf) {
    const openers = this.blocks.filter(({ before }) => before.length);
    openers.forEach(({ before, first }, i) => (before.at(-1).dataset.figure = figureOf(this.cells.slice(first, openers[i + 1]?.first))));
  }

  repaint() {
    this.spans.forEach((span, index) => this.paint(index, span));
  }

  span(index) {
    this.draw(this.blocks[firstWhere(this.blocks.length, (i) => this.blocks[i].stop > index)]);
    return this.spans.get(index);
  }

  /** The cell on the next or previous line that is nearest across. */
  onOtherLine(index, step) {
    const box = (i) => this.span(i).getClientRects()[0] ?? this.span(i).getBoundingClientRect();
    const from = box(index);
    let [best, line] = [index, null];
    for (let i = index + step; i >= 0 && i < this.cells.length; i += step) {
      const { top, left } = box(i);
      if (Math.abs(top - from.top) < 10) continue;
      if (line !== null && Math.abs(top - line) > 10) break;
      if (line === null || Math.abs(left - from.left) < Math.abs(box(best).left - from.left)) best = i;
      line ??= top;
    }
    return best;
  }

  close() {
    this.observer.disconnect();
  }
}
