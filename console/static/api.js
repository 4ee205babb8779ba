// Calls the server. Addresses are relative, so that a proxy may put the console under a path.

import { parseExactly } from "./json.js";
import { token } from "./session.js";

/** @typedef {{ signal?: AbortSignal, secret?: string }} Options */

export class ApiError extends Error {
  /** @param {string} reason one of the API's, or AWAY if no answer came from it @param {string} message */
  constructor(reason, message) {
    super(message);
    this.reason = reason;
  }

  /** @param {unknown} error */
  static from(error) {
    return error instanceof ApiError ? error : new ApiError("UNKNOWN", String(error));
  }
}

/**
 * The responses of a call. Leaving the loop ends the call.
 * @template {keyof Api.Calls} Method
 * @param {Method} method @param {object} request @param {Options} [options]
 * @returns {AsyncGenerator<Api.Calls[Method]>}
 */
export async function* responses(method, request, { signal, secret = token() } = {}) {
  const left = new AbortController();
  try {
    const response = await fetch(`weirgate.v1.${method}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(secret && { Authorization: `Bearer ${secret}` }) },
      body: JSON.stringify(request, (_, value) => (typeof value === "bigint" ? String(value) : value)),
      signal: signal ? AbortSignal.any([signal, left.signal]) : left.signal,
    });
    if (!response.body || !response.headers.get("Content-Type")?.includes("json")) {
      throw new ApiError("AWAY", `Something other than weirgate answered, with status ${response.status}.`);
    }
    for await (const line of lines(response.body)) {
      const message = parseExactly(line);
      if ("reason" in message && "error" in message) throw new ApiError(message.reason, message.error);
      if (!response.ok) throw new ApiError("AWAY", `The answer had status ${response.status}.`);
      yield message;
    }
  } catch (error) {
    if (error instanceof ApiError) throw error;
    throw new ApiError("AWAY", signal?.aborted ? "No answer came in time." : "The connection failed.");
  } finally {
    left.abort();
  }
}

/**
 * @template {keyof Api.Calls} Method
 * @param {Method} method @param {object} request @param {Options} [options]
 * @returns {Promise<Api.Calls[Method]>}
 */
export async function call(method, request, options) {
  let answer;
  for await (answer of responses(method, request, options));
  if (!answer) throw new ApiError("AWAY", "The answer was empty.");
  return answer;
}

/** @param {ReadableStream<any>} body */
async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let begun = "";
  for (let read; !(read = await reader.read()).done; ) {
    const parts = read.value.split("\n");
    parts[0] = begun + parts[0];
    begun = parts.pop() ?? "";
    yield* parts.filter((line) => line !== "");
  }
  if (begun) yield begun;
}
