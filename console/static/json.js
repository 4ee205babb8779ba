// Reads JSON without rounding its numbers.

const MAX_INDENT = 16;

/** The strings, numbers, words and punctuation of valid JSON, as they were written. @param {string} json */
function* tokens(json) {
  const token = /[^\s"{}[\],:]+|\S/g;
  for (let match; (match = token.exec(json)); ) {
    if (match[0] === '"') {
      let end = token.lastIndex;
      while (end < json.length && json[end] !== '"') end += json[end] === "\\" ? 2 : 1;
      token.lastIndex = end + 1;
    }
    yield json.slice(match.index, token.lastIndex);
  }
}

/** Parses a message of the API. An integer that a number would round becomes a bigint. @param {string} json */
export function parseExactly(json) {
  if (!/":-?\d{16}/.test(json)) return JSON.parse(json);
  const wrapped = Array.from(tokens(json), (token) => {
    return /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `{"$int":"${token}"}` : token;
  });
  return JSON.parse(wrapped.join(""), (_, value) => (value?.$int ? BigInt(value.$int) : value));
}

/** The JSON of each of an object's values, in the order written. @param {string} json */
export function valuesOf(json) {
  const values = [];
  let depth = 0;
  let value = "";
  for (const token of tokens(json)) {
    if (depth === 1 && token === ":") value = "";
    else if (depth === 1 && (token === "," || token === "}")) values.push(value);
    else value += token;
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
  }
  return values;
}

/** @param {string} text */
export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** Changes only the space between tokens. @param {string} json */
export function indented(json) {
  let text = "";
  let depth = 0;
  let previous = "";
  for (const token of tokens(json)) {
    const opened = previous === "{" || previous === "[";
    const closes = token === "}" || token === "]";
    depth += Number(opened) - Number(closes);
    if (opened !== closes || previous === ",") text += `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
    text += token === ":" ? ": " : token;
    previous = token;
  }
  return text;
}
