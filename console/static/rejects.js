// The records that did not fit a table. They are read from its files, so only when asked for.

import { responses } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { Task } from "./loading.js";
import { Haul } from "./reading.js";
import { recordList } from "./record-list.js";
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

/** @param {string} name */
export function rejectsCard(name) {
  /** @type {Task<Haul["records"]>} */
  const rejects = new Task();
  const list = recordList("Rejects", [{ title: "Reason", look: "wide", cell: ({ reason = "" }) => errorText(reason) }]);
  const load = () => rejects.run((signal) => loadRejects(name, signal));
  return {
    close: () => rejects.cancel(),
    /** @param {Api.Table} table */
    view(table) {
      if (table.rejects <= 0) return card("Rejects", {}, h("p.all-clear", {}, "Every record has fitted."));
      if (!rejects.value && !rejects.error && !rejects.isRunning) load();
      const { value, error } = rejects;
      const note = value && value.length < table.rejects && [
        `The first ${number(value.length)} of ${number(table.rejects)}. `,
        prose("`weirgate table rejects` gives them all."),
      ];
      return card("Rejects", { note, buttons: button("Read again", load, { off: rejects.isRunning }) },
        error ? failure(error) : value ? list(value) : loading());
    },
  };
}
