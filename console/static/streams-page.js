/** @import { Column } from "./grid.js" */
/** @import { Page } from "./page.js" */
import { call } from "./api.js";
import { count, duration, number, size, sum } from "./format.js";
import { grid } from "./grid.js";
import { href } from "./routes.js";
import { badge, card, empty, heading, link } from "./widgets.js";

export const NO_STREAMS = card("Streams", {},
  empty("No streams yet", "Make one from a file: `weirgate produce orders orders.csv --key-field customer`"));

/** @param {Api.Stream} stream */
export const offsetsKept = ({ partitions }) => number(sum(partitions, ({ start, end }) => BigInt(end) - BigInt(start)));

/** Kafka does not say. @param {Api.Stream} stream */
export function sizeOf({ partitions }) {
  const isKnown = partitions.some(({ bytes }) => bytes !== undefined);
  return size(isKnown ? sum(partitions, ({ bytes }) => bytes ?? 0) : undefined);
}

/** @param {Api.Stream} stream */
export function retentionOf({ settings }) {
  const rules = [
    settings?.retention === "RETENTION_INTEREST" && "until finished",
    settings?.max_age_ms && duration(settings.max_age_ms),
    settings?.max_size && `${size(settings.max_size)} a partition`,
  ];
  return rules.filter(Boolean).join(", ") || "unlimited";
}

/** @param {Api.Stream} stream */
function nameCell({ stream, partitions }) {
  const failed = partitions.filter(({ error }) => error).length;
  const warning = failed > 0 && badge("bad", `${count(failed, "partition")} failed`);
  return [link(href(["streams", stream]), stream), " ", warning];
}

/** @type {Column<Api.Stream>[]} */
const COLUMNS = [
  { title: "Stream", cell: nameCell },
  { title: "Retention", cell: retentionOf },
  { title: "Partitions", look: "number", cell: ({ partitions }) => number(partitions.length) },
  { title: "Offsets kept", look: "number", cell: offsetsKept },
  { title: "Size", look: "number", cell: sizeOf },
];

/** @returns {Page<{ streams: Api.Stream[] }>} */
export function streamsPage() {
  const nameOf = (/** @type {Api.Stream} */ { stream }) => stream;
  const list = grid({ label: "Streams", columns: COLUMNS, keyOf: nameOf, nameOf });
  return {
    title: "Streams",
    load: (signal) => call("Streams/ListStreams", {}, { signal }),
    view: ({ streams }) => [
      heading("Streams", { below: "Open one to read its records." }),
      streams.length > 0 ? card("All streams", {}, list(streams)) : NO_STREAMS,
    ],
  };
}
