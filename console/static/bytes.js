// Shows the bytes of a key, value or header, and keeps null, empty, text and binary apart.

import { h } from "./dom.js";
import { size } from "./format.js";
import { indented, isJson } from "./json.js";

const HEX_BYTES = 1024;

/** @param {Api.Base64} base64 */
export const byteLength = (base64) => (base64.length / 4) * 3 - (base64.slice(-2).split("=").length - 1);

/** Returns the UTF-8 of `text`. @param {string} text @returns {Api.Base64} */
export function textBytes(text) {
  return btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));
}

/** Decodes no more than `limit` bytes. There is no `text` if they are binary. @param {Api.Base64} base64 */
function head(base64, /** @type {number} */ limit) {
  const binary = atob(base64.slice(0, Math.ceil(limit / 3) * 4)).slice(0, limit);
  const bytes = Uint8Array.from(binary, (character) => character.charCodeAt(0));
  const isCut = byteLength(base64) > limit;
  try {
    // As a stream, it leaves out a character that the limit has split.
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes, { stream: isCut });
    return { bytes, isCut, text: text.includes("\0") ? undefined : text };
  } catch {
    return { bytes, isCut, text: undefined };
  }
}

/** @param {Uint8Array} bytes */
const hex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/** A word of the console's own, which cannot be taken for data. @param {string} word */
export const marker = (word) => h("span.marker", {}, word);

/** @param {Api.Base64 | undefined} base64 */
export function inlineBytes(base64, limit = 120) {
  if (!base64) return marker(base64 === undefined ? "null" : "empty");
  const { bytes, isCut, text } = head(base64, limit);
  if (text !== undefined) return h("span.data", {}, text, isCut && marker("…"));
  // A byte takes three characters.
  const shown = bytes.subarray(0, limit / 3);
  return h("span.data.hex", {}, marker("binary"), " ", hex(shown), byteLength(base64) > shown.length && marker("…"));
}

/** Shows a group's key as a person would type it. @param {Api.KeyStatus} status @param {number} [limit] */
export function inlineKey({ key, key_text }, limit) {
  return inlineBytes(key_text === undefined ? key : textBytes(key_text), limit);
}

/** @param {Api.Base64 | undefined} base64 @param {number} limit */
export function blockBytes(base64, limit) {
  if (!base64) return inlineBytes(base64);
  const { bytes, isCut, text } = head(base64, limit);
  const isIndented = text !== undefined && !isCut && /^\s*[{[]/.test(text) && isJson(text);
  const shown = text === undefined ? bytes.subarray(0, HEX_BYTES) : bytes;
  const kind = text === undefined ? "Binary" : isIndented ? "JSON, indented here" : "Text";
  const part = shown.length < byteLength(base64) ? `the first ${size(shown.length)} of ` : "";
  const body = text === undefined ? hex(shown).replace(/(.{47}) /g, "$1\n") : isIndented ? indented(text) : text;
  return [
    h("pre.data", { tabindex: 0, role: "group", "aria-label": "Value" }, body),
    h("p.muted", {}, `${kind} · ${part}${size(byteLength(base64))}`),
  ];
}
