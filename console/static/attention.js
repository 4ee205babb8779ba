// What needs a person, worst first, with its cause.

/** @import { Consumer, State } from "./consumers.js" */
/** @import { Child } from "./dom.js" */
import { inlineKey } from "./bytes.js";
import { stateBadge, toneOf } from "./consumers.js";
import { h } from "./dom.js";
import { count, cut, duration, number } from "./format.js";
import { describeMissing } from "./gaps.js";
import { consumerHref, href } from "./routes.js";
import { badge, errorText, link, muted, prose } from "./widgets.js";

const ERROR_CHARACTERS = 200;

/** @param {Api.KeyStatus} status */
export const isWaiting = (status) => status.state !== "KEY_STATE_RUNNING";

/** The server's reason is of one partition, so where a group's totals say more, they are used. */
export function cause(/** @type {Consumer} */ { state, reason }, /** @type {Api.Group | undefined} */ group) {
  /** @type {{ [state in State]?: string }} */
  const ofGroup = group ? {
    held: `${count(group.progress.held, "key")} held, waiting for a retry or a skip.`,
    retrying: group.progress.delayed > 0 ? `${count(group.progress.delayed, "key")} waiting to retry.` : undefined,
    paused: "No records are given to readers until it is resumed.",
    "no readers": `Nothing reads for it. Start \`weirgate work ${group.stream} --group ${group.group}\`.`,
  } : {};
  const behind = "Its oldest record is over a minute old, and its lag is not shrinking.";
  return prose(ofGroup[state] ?? (state === "behind" ? `${behind} ${reason}` : reason));
}

/** @param {string} key @param {string} tone @param {Child} label @param {Child} title @param {Child} body */
function item(key, tone, label, title, body, /** @type {Child} */ aside = undefined) {
  return h(`li.${tone}`, { key },
    h("div", {}, label),
    h("div.about", {}, h("h3", {}, title), body),
    h("div.aside", {}, aside));
}

/** @param {Consumer} consumer @param {Api.Group | undefined} group */
export function consumerItem(consumer, group) {
  const { id, state, kind, name, stream, lag, oldestAgeMs } = consumer;
  const keys = group?.top_keys.filter(isWaiting) ?? [];
  return item(id, toneOf(state), stateBadge(state),
    [link(consumerHref(consumer), name), " ", muted(`${kind} on ${stream}`)],
    [
      h("p", {}, cause(consumer, group)),
      keys.map((status) => {
        return h("p.sample", {}, inlineKey(status, 40), " ", errorText(cut(status.error, ERROR_CHARACTERS)));
      }),
    ],
    [h("strong", {}, `${number(lag)} behind`), oldestAgeMs !== undefined && muted(`oldest ${duration(oldestAgeMs)}`)]);
}

/** @param {Api.Node} node */
export function deadNodeItem({ node }) {
  return item(`node/${node}`, "bad", badge("bad", "Dead"), [link(href(["nodes"]), node), " ", muted("node")],
    h("p", {}, "It has stopped answering. The others take over its work."));
}

/** @param {Api.Group} group */
export function deadLettersItem({ stream, group, progress }) {
  return item(`letters/${stream}/${group}`, "plain", badge("plain", "Dead letters"),
    [link(href(["groups", stream, group]), group), " ", muted(`group on ${stream}`)],
    h("p", {}, `${count(progress.dead, "record")} set aside, and not redriven.`));
}

/** @param {Api.Table} table */
const tableTitle = ({ table, stream }) => [link(href(["tables", table]), table), " ", muted(`table on ${stream}`)];

/** @param {Api.Table} table */
export function missingRowsItem(table) {
  return item(`missing/${table.table}`, "warn", badge("warn", "Missing rows"), tableTitle(table),
    h("p", {}, describeMissing(table).join(" ")));
}

/** @param {Api.Table} table */
export function rejectsItem(table) {
  return item(`rejects/${table.table}`, "warn", badge("warn", "Rejects"), tableTitle(table),
    h("p", {}, `${count(table.rejects, "record")} did not fit its columns.`));
}
