// Sums up the lines of GetLag for each consumer, and says how each stands.

/** @import { Tone } from "./widgets.js" */
import { responses } from "./api.js";
import { enumWords } from "./format.js";
import { badge } from "./widgets.js";

export const LAG_LINES = 50_000;
/** A consumer with no fault is still worth a look if its lag is this old, and is not shrinking. */
const BEHIND_MS = 60_000;

/** Worst first. @satisfies {{ [state: string]: [Tone, string] }} */
const STATES = {
  stopped: ["bad", "Stopped"],
  outage: ["bad", "Outage"],
  held: ["bad", "Held"],
  unknown: ["bad", "Unknown"],
  unmatched: ["warn", "Unmatched"],
  "no readers": ["warn", "No readers"],
  "at risk": ["warn", "At risk"],
  paused: ["warn", "Paused"],
  retrying: ["warn", "Retrying"],
  behind: ["warn", "Behind"],
  ok: ["good", "OK"],
};
const WORST_FIRST = Object.keys(STATES);

/** @typedef {keyof typeof STATES} State */

/**
 * @typedef {object} Consumer
 * @property {string} id
 * @property {string} kind `group`, `table` or `cursor`
 * @property {string} stream
 * @property {string} name
 * @property {State} state that of its worst partition
 * @property {string} reason that partition's
 * @property {bigint} lag
 * @property {number} [rate]
 * @property {Int} [oldestAgeMs]
 */

/** @param {string} kind @param {string} stream @param {string} name */
export const consumerId = (kind, stream, name) => `${kind}/${stream}/${name}`;

/** @param {State} state */
export const toneOf = (state) => STATES[state][0];

/** Nothing, until the lag report has come. @param {State | undefined} state */
export const stateBadge = (state) => state && badge(STATES[state][0], STATES[state][1]);

/** @param {State} state */
const rank = (state) => WORST_FIRST.indexOf(state);

/** @param {Api.Lag} line @returns {State} */
function stateOf(line) {
  const status = enumWords(line.status, "LAG_STATUS");
  if (status !== "ok") return status in STATES ? /** @type {State} */ (status) : "unknown";
  if (line.at_risk > 0) return "at risk";
  return (line.oldest_age_ms ?? 0) > BEHIND_MS && line.pace?.catch_up_ms === undefined ? "behind" : "ok";
}

/** @param {Map<string, Consumer>} consumers @param {Api.Lag} line */
function add(consumers, line) {
  const { stream, consumer: { name }, reason } = line;
  const kind = enumWords(line.consumer.kind, "CONSUMER_KIND");
  const id = consumerId(kind, stream, name);
  const state = stateOf(line);
  /** @type {Consumer} */
  const consumer = consumers.get(id) ?? { id, kind, stream, name, state, reason, lag: 0n };
  consumers.set(id, consumer);
  if (rank(state) < rank(consumer.state) || (state === consumer.state && !consumer.reason)) {
    Object.assign(consumer, { state, reason });
  }
  consumer.lag += BigInt(line.lag);
  if (line.pace) consumer.rate = (consumer.rate ?? 0) + line.pace.rate;
  if ((line.oldest_age_ms ?? -1) > (consumer.oldestAgeMs ?? -1)) consumer.oldestAgeMs = line.oldest_age_ms;
}

/** Worst first, and then by name, so that rows do not move as lags do. @param {AbortSignal} signal */
export async function loadConsumers(signal) {
  /** @type {Map<string, Consumer>} */
  const byId = new Map();
  let lines = 0;
  for await (const { lags } of responses("Streams/GetLag", {}, { signal })) {
    lags.forEach((line) => add(byId, line));
    lines += lags.length;
    if (lines > LAG_LINES) break;
  }
  const all = [...byId.values()].sort((a, b) => rank(a.state) - rank(b.state) || (a.id < b.id ? -1 : 1));
  return { all, byId, troubled: all.filter(({ state }) => state !== "ok"), isCut: lines > LAG_LINES };
}
