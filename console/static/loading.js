// The two ways that data arrives: by polling, and once when it is asked for.

import { ApiError } from "./api.js";
import { redraw } from "./dom.js";

const POLL_EVERY_MS = 2000;
const POLL_TIMEOUT_MS = 15_000;
/** A slow server gets a rest of so many times what its answer took. */
const REST_FACTOR = 2;

/** @template T */
export class Poll {
  /** The last good answer, which outlives an error. @type {T | undefined} */
  value;
  /** @type {ApiError | undefined} */
  error;
  /** When `value` came. */
  at = 0;
  #load;
  #stopped = new AbortController();
  #timer = 0;
  #isLoading = false;
  #isWantedAgain = false;

  /** @param {(signal: AbortSignal) => Promise<T>} load */
  constructor(load) {
    this.#load = load;
    document.addEventListener("visibilitychange", () => this.now(), { signal: this.#stopped.signal });
    this.now();
  }

  /** Loads at once, or straight after the load that is under way. */
  async now() {
    clearTimeout(this.#timer);
    this.#isWantedAgain = this.#isLoading;
    if (this.#isLoading || document.hidden || this.#stopped.signal.aborted) return;
    this.#isLoading = true;
    const began = performance.now();
    try {
      this.value = await this.#load(AbortSignal.any([this.#stopped.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]));
      this.error = undefined;
      this.at = Date.now();
    } catch (error) {
      this.error = ApiError.from(error);
    }
    this.#isLoading = false;
    redraw({ unasked: true });
    if (this.error?.reason === "UNAUTHENTICATED") return;
    const rest = Math.max(POLL_EVERY_MS, this.error ? 0 : (performance.now() - began) * REST_FACTOR);
    this.#timer = setTimeout(() => this.now(), this.#isWantedAgain ? 0 : rest);
  }

  stop() {
    this.#stopped.abort();
  }
}

/** @template T */
export class Task {
  /** @type {T | undefined} */
  value;
  /** @type {ApiError | undefined} */
  error;
  /** @type {AbortController | undefined} */
  #running;

  get isRunning() {
    return this.#running !== undefined;
  }

  /** Takes the place of a run that is under way. @param {(signal: AbortSignal) => Promise<T>} load */
  async run(load) {
    this.cancel();
    const running = (this.#running = new AbortController());
    redraw();
    const [outcome] = await Promise.allSettled([load(running.signal)]);
    if (running.signal.aborted) return;
    this.value = outcome.status === "fulfilled" ? outcome.value : undefined;
    this.error = outcome.status === "rejected" ? ApiError.from(outcome.reason) : undefined;
    this.#running = undefined;
    redraw();
  }

  cancel() {
    this.#running?.abort();
    this.#running = undefined;
  }

  clear() {
    this.cancel();
    this.value = this.error = undefined;
  }
}
