// One record in full, and the button that opens it.

/** @import { ApiError } from "./api.js" */
/** @import { PlacedRecord } from "./record-list.js" */
import { blockBytes, inlineBytes } from "./bytes.js";
import { h } from "./dom.js";
import { count, cut, timestamp } from "./format.js";
import { button, callout, facts, muted, prose } from "./widgets.js";

const VALUE_BYTES = 16 * 1024;
const KEY_BYTES = 1024;
const HEADERS = 50;
const HEADER_NAME_CHARACTERS = 256;
/** The server says this of plain binary, which is no fault of the record. */
const PLAIN_BINARY = "names no schema";

/** @param {{ partition: number, offset: Int }} place */
export const placeOf = ({ partition, offset }) => `${partition}:${offset}`;

/** @param {string} place @param {boolean} isOpen @param {() => unknown} toggle */
export function recordButton(place, isOpen, toggle) {
  return button("Record", toggle, { look: "quiet", "aria-expanded": isOpen, "aria-label": `Record ${place}` });
}

/** Says why records that were to be decoded are shown as bytes. @param {ApiError | undefined} error */
export function decodeFailureCallout(error) {
  return error && callout("warn",
    h("strong", {}, "Records cannot be decoded now, so their bytes are shown"),
    h("p", {}, prose(error.message)));
}

/** @param {string | undefined} reason */
function decodeErrorNote(reason) {
  if (reason === undefined || reason.includes(PLAIN_BINARY)) return undefined;
  return h("p.muted", {}, "Not decoded: ", prose(reason));
}

/** @param {PlacedRecord} record */
export function recordView({ key, value, headers, timestamp: written, decodeError }) {
  // A dead letter's own headers come last, so the cut is in the middle.
  const hidden = Math.max(0, headers.length - HEADERS);
  const lines = headers.toSpliced(HEADERS / 2, hidden).map((header) => {
    const name = h("span.data.muted", {}, cut(header.name, HEADER_NAME_CHARACTERS));
    return h("li", {}, name, ": ", inlineBytes(header.value, KEY_BYTES));
  });
  if (hidden > 0) lines.splice(HEADERS / 2, 0, h("li", {}, muted(`${count(hidden, "header")} left out`)));
  return h("div.record", {},
    facts(["Value", [blockBytes(value, VALUE_BYTES), decodeErrorNote(decodeError)]]),
    facts(
      ["Key", inlineBytes(key, KEY_BYTES)],
      ["Time (UTC)", timestamp(written)],
      ["Headers", lines.length > 0 ? h("ul", {}, lines) : muted("none")]));
}
