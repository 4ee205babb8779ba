// Pause, resume, retry or dismiss rejects, and give up damaged segments. Each gives the sentence that reports it.

import { call } from "./api.js";
import { h } from "./dom.js";
import { count, someOf } from "./format.js";
import { gapsOf } from "./gaps.js";
import { ask } from "./operations.js";

/** @param {Api.Table} table */
export async function togglePause({ table, paused }) {
  await call(paused ? "Tables/ResumeTable" : "Tables/PauseTable", { table });
  return paused ? `Resumed ${table}.` : `Paused ${table}. Queries that need newer rows fail until it is resumed.`;
}

/** @param {Api.Table} table */
export async function retryRejects({ table, settings }) {
  const { rejects } = await call("Tables/UpdateTable", { table, retry_rejects: true });
  if (rejects > 0) return `Retried the rejects. ${table} still has ${count(rejects, "reject")}.`;
  // A table does not count a reject that it has stopped before, so it may still have one.
  return settings.on_reject === "ON_REJECT_STOP" ? "Retried the rejects." : "Retried the rejects. None is left.";
}

/** @param {Api.Table} table */
export async function dismissRejects({ table, upsert, settings }) {
  const body = [
    h("p", {}, `Every reject of ${table} is marked as dealt with, including any that is not listed here. `,
      "They get no rows, are no longer listed, and no longer make answers incomplete."),
    upsert && h("p", {}, "A key whose newest record was rejected keeps its older row, and lookups give that row."),
    settings.on_reject === "ON_REJECT_STOP" && h("p", {}, "If the table has stopped before one, it goes on past it."),
  ];
  if (!(await ask("Dismiss all rejects?", body, "Dismiss rejects"))) return;
  const { dismissed } = await call("Tables/DismissRejects", { table });
  return dismissed > 0 ? `Dismissed ${count(dismissed, "reject")}.` : "There were no rejects left to dismiss.";
}

/** @param {Api.Segment} segment */
const placeOf = ({ partition, start, end }) => `offsets ${start} to ${BigInt(end) - 1n} of partition ${partition}`;

/** @param {Api.Table} table @param {Api.Segment[]} damaged */
export async function dropDamaged(table, damaged) {
  const body = [
    h("p", {}, h("strong", {}, `The table ${table.table} loses the rows of its damaged segments for good.`),
      ` They are now ${someOf(damaged.map(placeOf))}. `,
      "The server looks at every file first, and also gives up any other segment that it cannot rebuild."),
    h("p", {}, "Their offsets then count as lost, so answers are incomplete. ",
      "If you have copies of the files, cancel and put them back instead."),
  ];
  if (!(await ask("Give up the damaged segments?", body, "Give up their rows"))) return;
  const { lost } = gapsOf(await call("Tables/DropDamagedSegments", { table: table.table }));
  return lost > gapsOf(table).lost
    ? `Gave up the damaged segments. ${table.table} has lost ${count(lost, "offset")} in all.`
    : "No segment had to be given up.";
}
