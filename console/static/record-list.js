// A table of records, of which one at a time is open.

/** @import { Column } from "./grid.js" */
import { inlineBytes } from "./bytes.js";
import { timestamp } from "./format.js";
import { grid } from "./grid.js";
import { placeOf, recordButton, recordView } from "./record-view.js";

/** @typedef {Api.Record & { partition: number, reason?: string, decodeError?: string }} PlacedRecord */

/** @param {string} label @param {Column<PlacedRecord>[]} more columns that follow the value */
export function recordList(label, more) {
  let open = "";
  return grid({
    label,
    stacks: true,
    keyOf: placeOf,
    detailOf: (record) => open === placeOf(record) && recordView(record),
    columns: /** @type {Column<PlacedRecord>[]} */ ([
      { title: "Partition", look: "number", cell: (record) => String(record.partition) },
      { title: "Offset", look: "number", cell: (record) => String(record.offset) },
      { title: "Time (UTC)", cell: (record) => timestamp(record.timestamp) },
      { title: "Key", cell: (record) => inlineBytes(record.key, 40) },
      { title: "Value", look: "wide", cell: (record) => inlineBytes(record.value) },
      ...more,
      {
        title: "Show",
        look: "buttons",
        cell: (record) => {
          const place = placeOf(record);
          return recordButton(place, open === place, () => (open = open === place ? "" : place));
        },
      },
    ]),
  });
}
