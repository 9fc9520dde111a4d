// Columns of numbers in the few bytes that a saved page holds them in. packing.py is the other half.

const NULL = -(2 ** 31);
const INFINITE = 2 ** 31 - 1;

async function piped(bytes, stream) {
  return new Uint8Array(await new Response(new Blob([bytes]).stream().pipeThrough(stream)).arrayBuffer());
}

function unpackBytes(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return piped(bytes, new DecompressionStream("deflate"));
}

async function packBytes(bytes) {
  const packed = await piped(bytes, new CompressionStream("deflate"));
  return btoa(Array.from(packed, (byte) => String.fromCharCode(byte)).join(""));
}

const unpackJson = async (text) => JSON.parse(new TextDecoder().decode(await unpackBytes(text)));
const packJson = (value) => packBytes(JSON.stringify(value));

/** NaN stands for null. */
async function unpackNumbers(name, text) {
  const bytes = await unpackBytes(text);
  const n = bytes.length / 4;
  const scale = BOOT.rules.scales[name] ?? 1;
  const isRising = BOOT.rules.rising.includes(name);
  const values = new Float64Array(n);
  for (let i = 0; i < n; i++) {
    const whole = bytes[i] | (bytes[n + i] << 8) | (bytes[2 * n + i] << 16) | (bytes[3 * n + i] << 24);
    if (isRising) values[i] = whole + (values[i - 1] ?? 0);
    else if (whole === NULL) values[i] = NaN;
    else values[i] = (whole === INFINITE ? Infinity : whole) / scale;
  }
  return values;
}

function packNumbers(name, values) {
  const n = values.length;
  const bytes = new Uint8Array(4 * n);
  values.forEach((value, i) => {
    let whole = value === null ? NULL : Math.min(INFINITE, Math.round(value * (BOOT.rules.scales[name] ?? 1)));
    if (BOOT.rules.rising.includes(name)) whole -= values[i - 1] ?? 0;
    for (let byte = 0; byte < 4; byte++) bytes[byte * n + i] = whole >> (8 * byte);
  });
  return packBytes(bytes);
}

/** The tables, with `convert(name, column)` in place of each of their columns. */
async function convertColumns(tables, convert) {
  const converted = {};
  for (const [table, columns] of Object.entries(tables)) {
    converted[table] = {};
    for (const [name, column] of Object.entries(columns)) converted[table][name] = await convert(name, column);
  }
  return converted;
}

/** A live text's data, as a saved page holds them. */
async function packText({ texts, words, tokens: { top_tokens, top_logprobs, ...tokens }, contexts, media, versus, ...others }) {
  const tables = { texts, words, tokens };
  const labels = [...new Set((top_tokens ?? []).flatMap((row) => row ?? []))];
  if (top_tokens) {
    const numbered = new Map(labels.map((label, i) => [label, i]));
    tokens.n_top = top_tokens.map((row) => row?.length ?? 0);
    tables.top = {
      top_label: top_tokens.flatMap((row) => row ?? []).map((label) => numbered.get(label)),
      top_logprob: top_logprobs.flatMap((row) => row ?? []),
    };
  }
  versus.forEach(({ logprob }, i) => (tables[`versus ${i}`] = { rival: logprob }));
  return {
    ...others,
    versus: versus.map(({ logprob, ...figures }) => figures),
    numbers: await convertColumns(tables, packNumbers),
    rest: await packJson({ contexts, labels, media }),
  };
}
