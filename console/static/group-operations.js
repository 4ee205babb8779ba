// Retry, skip, redrive, pause and resume. Each gives the sentence that reports it.

/** @import { Child } from "./dom.js" */
import { call } from "./api.js";
import { inlineKey } from "./bytes.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { ask } from "./operations.js";

/** @param {Api.Group} group */
const nameOf = ({ stream, group }) => ({ stream, group });

/** By its place, since a key may be null or cut short, and may have moved on to another record. */
function selection(/** @type {Api.Group} */ group, /** @type {Api.KeyStatus | undefined} */ only) {
  return { ...nameOf(group), ...(only ? { partition: only.partition, offset: only.offset } : { all: true }) };
}

/** @param {Api.Group} group @param {Api.KeyStatus} [only] */
export async function retry(group, only) {
  const { records } = await call("Groups/RetryRecords", selection(group, only));
  if (records <= 0) return "Nothing was waiting any more, so nothing was retried.";
  const when = group.paused ? "once the group is resumed" : group.readers === 0 ? "once a reader connects" : "now";
  return `${count(records, "record")} will run again ${when}.`;
}

/** @param {Api.Group} group @param {Api.KeyStatus} [only] */
export async function skip(group, only) {
  const { held, delayed } = group.progress;
  const total = count(BigInt(held) + BigInt(delayed), "record");
  const letters = h("code", {}, group.settings.dead_letter);
  /** @type {Child} */
  const effect = only
    ? [`Offset ${only.offset} of partition ${only.partition}, with the key `, inlineKey(only),
      ", becomes a dead letter in ", letters, `. Its key goes on, with ${count(only.waiting, "record")} waiting.`]
    : [`Every held or delayed record (now ${total}) becomes a dead letter in `, letters, ". Their keys go on."];
  const body = [h("p", {}, effect), h("p", {}, "A redrive can bring a dead letter back, but not in its first order.")];
  if (!(await ask(only ? "Skip this record?" : "Skip all waiting records?", body, only ? "Skip" : "Skip all"))) return;
  const { records } = await call("Groups/SkipRecords", selection(group, only));
  return `Skipped ${count(records, "record")}.`;
}

/** @param {Api.Group} group */
export async function redrive(group) {
  const { records: found } = await call("Groups/Redrive", { ...nameOf(group), dry_run: true });
  if (found <= 0) return "There are no dead letters left to redrive.";
  const body = [
    h("p", {}, `The group ${group.group} gets back ${count(found, "dead letter")}, and runs each again.`),
    h("p", {}, "Each runs before its key's waiting records, but after those that have finished since. ",
      `The stream ${group.stream} and its other groups are not touched.`),
  ];
  if (!(await ask(`Redrive ${count(found, "dead letter")}?`, body, "Redrive"))) return;
  // No more than was agreed to, though others may have died meanwhile.
  const { records } = await call("Groups/Redrive", { ...nameOf(group), count: found });
  return `Redrove ${count(records, "dead letter")}.`;
}

/** @param {Api.Group} group */
export async function togglePause(group) {
  await call(group.paused ? "Groups/ResumeGroup" : "Groups/PauseGroup", nameOf(group));
  return group.paused ? `Resumed ${group.group}.` : `Paused ${group.group}. Records that readers hold still run.`;
}
