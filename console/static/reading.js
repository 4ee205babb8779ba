// Reads a bounded page of a stream's records. It moves no cursor.

/** @import { PlacedRecord } from "./record-list.js" */
import { responses } from "./api.js";

const PAGE_BASE64_CHARACTERS = (16 * 1024 * 1024 * 4) / 3;
/** A search for a rare key would otherwise read the whole stream. */
const PAGE_TIME_MS = 5000;

/**
 * @typedef {object} ReadRequest
 * @property {string} stream
 * @property {string} [from]
 * @property {number} [partition]
 * @property {Api.Base64} [key]
 * @property {string} [stream_id]
 * @property {Api.Span[]} [resume]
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
 * `rest` is the request for the next page, if there is one.
 * @param {ReadRequest} request @param {number} limit @param {AbortSignal} signal
 * @returns {Promise<{ records: PlacedRecord[], rest?: ReadRequest }>}
 */
export async function readRecords(request, limit, signal) {
  const haul = new Haul(limit);
  const deadline = performance.now() + PAGE_TIME_MS;
  /** @type {Map<number, Api.Span>} */
  const spans = new Map();
  let streamId = "";
  for await (const response of responses("Streams/Subscribe", { ...request, drain: true }, { signal })) {
    streamId ||= response.stream_id;
    response.spans.forEach((span) => spans.set(span.partition, span));
    const span = spans.get(response.partition);
    if (response.stream_id || !span) continue;
    span.next = response.next;
    for (const record of response.records) {
      if (haul.isFull) {
        span.next = record.offset;
        break;
      }
      haul.add({ ...record, partition: response.partition });
    }
    if (haul.isFull || performance.now() > deadline) break;
  }
  const resume = [...spans.values()].filter((span) => span.next < span.end);
  return { records: haul.records, rest: resume.length > 0 ? { ...request, stream_id: streamId, resume } : undefined };
}
