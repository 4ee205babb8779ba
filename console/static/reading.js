// Reads a bounded page of a stream's records. It moves no cursor.

/** @import { PlacedRecord } from "./record-list.js" */
import { ApiError, responses } from "./api.js";

const PAGE_BASE64_CHARACTERS = (16 * 1024 * 1024 * 4) / 3;
/** A search for a rare key would otherwise read the whole stream. */
const PAGE_TIME_MS = 5000;

/**
 * @typedef {object} ReadRequest
 * @property {string} stream
 * @property {string} [from]
 * @property {number} [partition]
 * @property {Api.Base64} [key] the UTF-8 of a key as it was typed
 * @property {string} [stream_id]
 * @property {Api.Span[]} [resume]
 */

/**
 * @typedef {object} RecordPage
 * @property {PlacedRecord[]} records
 * @property {ReadRequest} [rest] the request for the next page, if there is one
 * @property {ApiError} [decodeFailure] why the records are not decoded, though that was asked for
 */

/** About what a record takes in memory. @param {Api.Record} record */
function weight({ key = "", value = "", headers }) {
  const ofHeaders = headers.reduce((total, header) => total + header.name.length + (header.value?.length ?? 0), 0);
  return key.length + value.length + ofHeaders;
}

/** Gathers records until there are so many, or they are too large. */
export class Haul {
  /** @type {PlacedRecord[]} */
  records = [];
  #weight = 0;
  #limit;

  /** @param {number} limit */
  constructor(limit) {
    this.#limit = limit;
  }

  get isFull() {
    return this.records.length >= this.#limit || this.#weight >= PAGE_BASE64_CHARACTERS;
  }

  /** @param {PlacedRecord} record */
  add(record) {
    this.records.push(record);
    this.#weight += weight(record);
  }
}

/**
 * Reads records as they are stored.
 * @param {ReadRequest} request @param {number} limit @param {AbortSignal} signal
 */
export const readBytes = (request, limit, signal) => readPage(request, undefined, limit, signal);

/**
 * Reads records decoded, or as they are stored if the schema registry cannot be reached. They are only for showing.
 * @param {ReadRequest} request @param {number} limit @param {AbortSignal} signal
 * @returns {Promise<RecordPage>}
 */
export async function readDecoded(request, limit, signal) {
  try {
    return await readPage(request, {}, limit, signal);
  } catch (error) {
    if (!(error instanceof ApiError) || error.reason !== "UNAVAILABLE") throw error;
    // If it is the stream that is unavailable, this read fails too.
    const page = await readBytes(request, limit, signal);
    return { ...page, decodeFailure: error };
  }
}

/**
 * @param {ReadRequest} request @param {object | undefined} decoding @param {number} limit @param {AbortSignal} signal
 * @returns {Promise<RecordPage>}
 */
async function readPage(request, decoding, limit, signal) {
  const haul = new Haul(limit);
  const deadline = performance.now() + PAGE_TIME_MS;
  /** @type {Map<number, Api.Span>} */
  const spans = new Map();
  let streamId = "";
  for await (const response of responses("Streams/Subscribe", { ...request, decoding, drain: true }, { signal })) {
    streamId ||= response.stream_id;
    response.spans.forEach((span) => spans.set(span.partition, span));
    const span = spans.get(response.partition);
    if (response.stream_id || !span) continue;
    span.next = response.next;
    const reasons = new Map(response.decode_errors.map(({ index, reason }) => [index, reason]));
    for (const [index, record] of response.records.entries()) {
      if (haul.isFull) {
        span.next = record.offset;
        break;
      }
      haul.add({ ...record, partition: response.partition, decodeError: reasons.get(index) });
    }
    if (haul.isFull || performance.now() > deadline) break;
  }
  const resume = [...spans.values()].filter((span) => span.next < span.end);
  return { records: haul.records, rest: resume.length > 0 ? { ...request, stream_id: streamId, resume } : undefined };
}
