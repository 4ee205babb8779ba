// The last minutes of each consumer's lag and rate. The server keeps none, so it begins when the page is opened.

/** @import { Consumer } from "./consumers.js" */

export const HISTORY_MS = 10 * 60_000;
const CONSUMERS_KEPT = 500;

/** @typedef {{ at: number, lag: bigint, rate: number }} Sample */

/** @type {Map<string, Sample[]>} */
let samplesById = new Map();

/** @param {Consumer[]} consumers worst first */
export function remember(consumers) {
  const at = Date.now();
  samplesById = new Map(consumers.slice(0, CONSUMERS_KEPT).map(({ id, lag, rate = 0 }) => {
    return [id, [...samplesOf(id).filter((sample) => sample.at >= at - HISTORY_MS), { at, lag, rate }]];
  }));
}

/** @param {string} id */
export const samplesOf = (id) => samplesById.get(id) ?? [];
