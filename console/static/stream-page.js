/** @import { Column } from "./grid.js" */
/** @import { Context, Page } from "./page.js" */
import { call } from "./api.js";
import { consumerGrid } from "./consumer-grid.js";
import { enumWords, number, size } from "./format.js";
import { grid } from "./grid.js";
import { recordBrowser } from "./record-browser.js";
import { href } from "./routes.js";
import { offsetsKept, retentionOf, sizeOf } from "./streams-page.js";
import { card, errorText, figures, heading, link, muted } from "./widgets.js";

/** @param {Api.Partition} partition */
function earliest({ error, held_by }) {
  if (error) return errorText(error);
  if (!held_by) return muted("none");
  return [held_by.name, " ", muted(`${enumWords(held_by.kind, "CONSUMER_KIND")}, at ${held_by.position}`)];
}

/** @type {Column<Api.Partition>[]} */
const COLUMNS = [
  { title: "Partition", look: "number", cell: ({ partition }) => String(partition) },
  { title: "Earliest consumer", look: "wide", cell: earliest },
  { title: "Start", look: "number", cell: ({ start }) => String(start) },
  { title: "End", look: "number", cell: ({ end }) => String(end) },
  { title: "Size", look: "number", cell: ({ bytes }) => size(bytes) },
];

/** @param {Context} context @param {string} name @returns {Page<Api.Stream>} */
export function streamPage({ lags, query }, name) {
  const partitions = grid({ label: "Partitions", columns: COLUMNS, keyOf: ({ partition }) => partition });
  const consumers = consumerGrid();
  /** @type {ReturnType<typeof recordBrowser> | undefined} */
  let browser;
  return {
    title: name,
    load: (signal) => call("Streams/GetStream", { stream: name }, { signal }),
    close: () => browser?.close(),
    view(stream) {
      const reading = lags()?.all.filter((consumer) => consumer.stream === name) ?? [];
      browser ??= recordBrowser(stream, query);
      return [
        heading(name, { above: link(href(["streams"]), "Streams") }),
        figures(
          ["Partitions", number(stream.partitions.length)],
          ["Offsets kept", offsetsKept(stream)],
          ["Size", sizeOf(stream)],
          ["Retention", retentionOf(stream)]),
        browser.view(stream),
        reading.length > 0 && card("Consumers", {}, consumers(reading)),
        card("Partitions", {}, partitions(stream.partitions.toSorted((a, b) => Number(!a.error) - Number(!b.error)))),
      ];
    },
  };
}
