// Numbers, times and names, as text.

export const NONE = "–";

const grouped = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @type {[string, number][]} */
const TIME_UNITS = [["d", 86_400_000], ["h", 3_600_000], ["m", 60_000], ["s", 1000]];

/** @param {Int | undefined} value */
export const number = (value) => (value === undefined ? NONE : grouped.format(value));

/** @param {number} value */
export const compact = (value) => short.format(value);

/** @param {Int} value @param {string} noun */
export const count = (value, noun) => `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;

/** @param {number | undefined} perSecond */
export function rate(perSecond) {
  if (perSecond === undefined) return NONE;
  return `${number(perSecond < 10 ? Math.round(perSecond * 10) / 10 : Math.round(perSecond))}/s`;
}

/** @template T @param {T[]} items @param {(item: T) => Int} valueOf */
export const sum = (items, valueOf) => items.reduce((total, item) => total + BigInt(valueOf(item)), 0n);

/** In its two greatest units. @param {Int | undefined} milliseconds */
export function duration(milliseconds) {
  if (milliseconds === undefined) return NONE;
  const total = Math.round(Number(milliseconds));
  const index = TIME_UNITS.findIndex(([, length]) => total >= length);
  if (index < 0) return `${total}ms`;
  const [[unit, length], lesser] = TIME_UNITS.slice(index);
  const rest = lesser ? Math.floor((total % length) / lesser[1]) : 0;
  return `${number(Math.floor(total / length))}${unit}${rest > 0 ? ` ${rest}${lesser[0]}` : ""}`;
}

/** @param {Int | undefined} bytes */
export function size(bytes) {
  if (bytes === undefined) return NONE;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Number(bytes))) / 10));
  return `${number(Math.round((Number(bytes) / 1024 ** power) * 10) / 10)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** In UTC. A time that no calendar has is given as its number. @param {Int | undefined} milliseconds */
export function timestamp(milliseconds) {
  if (milliseconds === undefined) return NONE;
  const date = new Date(Number(milliseconds));
  return Number.isNaN(date.getTime()) ? String(milliseconds) : date.toISOString().replace("T", " ").replace("Z", "");
}

/** @param {number} milliseconds */
export const clock = (milliseconds) => `${timestamp(milliseconds).slice(11, 19)} UTC`;

/** `ON_FAILURE_DEAD_LETTER` is `dead letter`. @param {string} value @param {string} prefix */
export const enumWords = (value, prefix) => value.slice(prefix.length + 1).toLowerCase().replaceAll("_", " ");

/** @param {string} text */
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string} text @param {number} limit */
export const cut = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}…` : text);

/** @param {string[]} names */
export function someOf(names, limit = 8) {
  const more = names.length - limit;
  return names.slice(0, limit).join(", ") + (more > 0 ? ` and ${number(more)} more` : "");
}

/** Reads `250ms`, `10s`, `5m` or `1h`. @param {string} text */
export function parseDuration(text) {
  const [, amount, unit] = /^(\d+)(ms|s|m|h)$/.exec(text) ?? [];
  return amount ? Number(amount) * (TIME_UNITS.find(([name]) => name === unit)?.[1] ?? 1) : undefined;
}
