// The small parts that pages are made of.

/** @import { ApiError } from "./api.js" */
/** @import { Attributes, Child, Children } from "./dom.js" */
import { h } from "./dom.js";
import { capitalized, cut, number } from "./format.js";

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

const MESSAGE_CHARACTERS = 2000;

/** @type {{ [reason: string]: [title: string, advice: string] | undefined }} */
const ADVICE = {
  AWAY: ["The server does not answer", "Check that `weirgate serve` is running, and can be reached from here."],
  UNAUTHENTICATED: ["You are not signed in", "Sign in again."],
  PERMISSION_DENIED: [
    "You lack the right to do this",
    "Sign in with a token that has it. Looking needs the role `read`, and the buttons need `admin`.",
  ],
  NO_SUCH_STREAM: ["There is no such stream", "Streams lists those that there are."],
  NO_SUCH_GROUP: ["There is no such group", "Groups lists those that there are."],
  NO_SUCH_TABLE: ["There is no such table", "Tables lists those that there are."],
  TOO_STALE: ["The table is not fresh enough", "Wait longer, or allow more staleness: `any` does not wait."],
  INVALID_ARGUMENT: ["The server cannot use that", ""],
  OFFSET_OUT_OF_RANGE: ["The partition does not have that offset", ""],
};

/** @param {string} address @param {Children} children */
export const link = (address, ...children) => h("a", { href: address }, children);

/** @param {Children} children */
export const muted = (...children) => h("span.muted", {}, children);

/** @param {Tone} tone @param {string} label */
export const badge = (tone, label) => h(`span.badge.${tone}`, {}, label);

/** A number that is only worth a look when it is not zero. @param {Int} value @param {Tone} tone */
export const flagged = (value, tone) => (value > 0 ? h(`strong.flagged.${tone}`, {}, number(value)) : muted("0"));

/** A message, with what it has in backticks set as code. @param {string} message */
export function prose(message) {
  const parts = cut(message, MESSAGE_CHARACTERS).split(/`([^`]+)`/);
  return h("span.prose", {}, parts.map((part, index) => (index % 2 ? h("code", {}, part) : part)));
}

/** What a worker or a decoder said, to the letter. @param {string} error */
export const errorText = (error) => h("span.error-text", {}, cut(error, MESSAGE_CHARACTERS));

/**
 * A button that is `off` keeps its focus, which a disabled one would drop.
 * @param {string} label @param {() => unknown} press
 * @param {{ look?: "primary" | "danger" | "quiet", off?: boolean } & Attributes} [options]
 */
export function button(label, press, { look, off = false, ...attributes } = {}) {
  const onclick = () => off || press();
  return h(`button.button.${look ?? "plain"}`, { type: "button", "aria-disabled": off, onclick, ...attributes }, label);
}

/** @param {string} label @param {Child} control */
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

/** @param {Attributes} attributes */
export const input = (attributes) => h("input", { autocomplete: "off", spellcheck: "false", ...attributes });

/** @param {Children} children */
export const actions = (...children) => h("div.actions", {}, children);

/** @param {string} title @param {{ above?: Child, beside?: Child, below?: Child, buttons?: Child }} [parts] */
export function heading(title, { above, beside, below, buttons } = {}) {
  return h("div.heading", {},
    h("div", {},
      above && h("p.crumbs", {}, above),
      h("div.title", {}, h("h1", {}, title), beside),
      below && h("p.muted", {}, below)),
    buttons && actions(buttons));
}

/** @param {string} title @param {{ note?: Child, buttons?: Child }} parts @param {Children} children */
export function card(title, { note, buttons }, ...children) {
  return h("section.card", { key: title, "aria-label": title, tabindex: -1 },
    h("header", {}, h("div", {}, h("h2", {}, title), note && h("p.muted", {}, note)), buttons && actions(buttons)),
    children);
}

/** @param {string} look @param {([string, Child] | false)[]} entries */
function terms(look, entries) {
  return h(`dl.${look}`, {}, entries.map((entry) => {
    return entry && h("div", { key: entry[0] }, h("dt", {}, entry[0]), h("dd", {}, entry[1]));
  }));
}

/** The few figures that lead a page. @param {([string, Child] | false)[]} entries */
export const figures = (...entries) => terms("figures", entries);

/** @param {([string, Child] | false)[]} entries */
export const facts = (...entries) => terms("facts", entries);

/** @param {string} title @param {string} [advice] */
export function empty(title, advice) {
  return h("div.empty", {}, h("strong", {}, title), advice && h("p", {}, prose(advice)));
}

export const loading = () => h("p.loading", { role: "status" }, "Loading…");

/** @param {Tone} tone @param {Children} children */
export const callout = (tone, ...children) => h(`div.callout.${tone}`, {}, children);

/** What went wrong, and what to do. @param {ApiError} error @param {Child} [more] */
export function failure(error, more) {
  const [title, advice] = ADVICE[error.reason] ?? [capitalized(error.reason.toLowerCase().replaceAll("_", " ")), ""];
  return h("div.callout.bad", { role: "alert" },
    h("strong", {}, title),
    h("p", {}, prose(error.message)),
    (advice || more) && h("p", {}, prose(advice), " ", more));
}
