// What a page is given, and what it gives.

/** @import { loadConsumers } from "./consumers.js" */
/** @import { Child } from "./dom.js" */

/** @typedef {Awaited<ReturnType<typeof loadConsumers>>} Lags */

/**
 * @typedef {object} Context
 * @property {URLSearchParams} query
 * @property {() => Lags | undefined} lags the latest report, which is polled whatever the page
 * @property {() => void} refresh
 */

/**
 * @template Data
 * @typedef {object} Page
 * @property {string} title
 * @property {(signal: AbortSignal) => Promise<Data>} load polled for as long as the page is open
 * @property {(data: Data) => Child} view
 * @property {() => void} [close]
 */

export {};
