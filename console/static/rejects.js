// The records that did not fit a table. They are read from its files, so only when asked for.

/** @import { operationButtons } from "./operations.js" */
import { responses } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { Task } from "./loading.js";
import { Haul } from "./reading.js";
import { recordList } from "./record-list.js";
import { dismissRejects, retryRejects } from "./table-operations.js";
import { button, card, errorText, failure, loading, prose } from "./widgets.js";

const REJECTS = 500;

/** @param {string} table @param {AbortSignal} signal */
async function loadRejects(table, signal) {
  const haul = new Haul(REJECTS);
  for await (const { rejects } of responses("Tables/ListRejects", { table }, { signal })) {
    for (const { partition, record, reason } of rejects) {
      haul.add({ ...record, partition, reason });
      if (haul.isFull) return haul.records;
    }
  }
  return haul.records;
}

/** @param {Api.Table} table @param {string} status */
const partitionsThatAre = ({ partitions }, status) => partitions.filter((lag) => lag.status === `LAG_STATUS_${status}`);

/** A table does not count a reject that it has stopped before, but lists it. @param {Api.Table} table */
function placesOfStops(table) {
  const stopped = table.settings.on_reject === "ON_REJECT_STOP" ? partitionsThatAre(table, "STOPPED") : [];
  return stopped.map(({ partition, consumer }) => `${partition}:${consumer.position}`).join();
}

/** @param {Api.Table} table */
function noRejects(table) {
  if (partitionsThatAre(table, "UNMATCHED").length > 0) {
    return h("p.inset", {}, "There are no rejects, but rows are all null where no field is a column.");
  }
  if (partitionsThatAre(table, "UNKNOWN").length > 0) {
    return h("p.inset", {}, "Some partitions do not answer, so their rejects are not known.");
  }
  return h("p.all-clear", {}, "There are no rejects to deal with.");
}

/** @param {string} name @param {ReturnType<typeof operationButtons>} operation */
export function rejectsCard(name, operation) {
  /** @type {Task<Haul["records"]>} */
  const rejects = new Task();
  const list = recordList("Rejects", [{ title: "Reason", look: "wide", cell: ({ reason = "" }) => errorText(reason) }]);
  const load = () => rejects.run((signal) => loadRejects(name, signal));
  /** @type {{ count: Int, stops: string }} */
  let seen = { count: 0, stops: "" };

  /** Those that are left may have other reasons now, so they are read again. @param {Api.Table} table */
  async function retry(table) {
    const report = await retryRejects(table);
    rejects.clear();
    return report;
  }

  /** @param {Api.Table} table */
  async function dismiss(table) {
    const report = await dismissRejects(table);
    if (report) rejects.clear();
    return report;
  }

  return {
    close: () => rejects.cancel(),
    /** @param {Api.Table} table */
    view(table) {
      const stops = placesOfStops(table);
      // What was read may have been dismissed, here or elsewhere.
      if (table.rejects < seen.count || stops !== seen.stops) rejects.clear();
      seen = { count: table.rejects, stops };
      const mayHaveRejects = table.rejects > 0 || stops !== "";
      if (mayHaveRejects && !rejects.value && !rejects.error && !rejects.isRunning) load();
      const { value, error } = rejects;
      if (!mayHaveRejects || (table.rejects <= 0 && value?.length === 0)) return card("Rejects", {}, noRejects(table));
      const note = value && value.length < table.rejects && [
        `The first ${number(value.length)} of ${number(table.rejects)}. `,
        prose("`weirgate table rejects` gives them all."),
      ];
      const buttons = [
        button("Read again", load, { off: rejects.isRunning }),
        operation("Retry rejects", () => retry(table)),
        operation("Dismiss rejects", () => dismiss(table)),
      ];
      return card("Rejects", { note, buttons }, error ? failure(error) : value ? list(value) : loading());
    },
  };
}
