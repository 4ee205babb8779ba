// What a table lacks of the records that it has passed, as the server counts it.

import { count, sum } from "./format.js";

/** Adds up the offsets that its partitions lack. @param {Api.Table} table */
export function gapsOf({ partitions }) {
  return {
    lost: sum(partitions, ({ lost }) => lost),
    skipped: sum(partitions, ({ skipped }) => skipped),
    damaged: sum(partitions, ({ damaged }) => damaged),
  };
}

/** Gives a sentence for each reason, other than rejects, why it lacks rows. @param {Api.Table} table */
export function describeMissing(table) {
  const { damaged, lost, skipped } = gapsOf(table);
  return [
    damaged > 0 && `The files of ${count(damaged, "offset")} are damaged.`,
    lost > 0 && `It lost ${count(lost, "offset")}, to retention, compaction or damage.`,
    skipped > 0 && `A seek skipped ${count(skipped, "offset")}.`,
  ].filter((sentence) => sentence !== false);
}
