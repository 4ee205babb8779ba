/** @import { Column } from "./grid.js" */
/** @import { Context, Page } from "./page.js" */
import { call } from "./api.js";
import { consumerId, stateBadge } from "./consumers.js";
import { number, size, sum } from "./format.js";
import { gapsOf } from "./gaps.js";
import { grid } from "./grid.js";
import { href } from "./routes.js";
import { card, empty, flagged, heading, link, muted } from "./widgets.js";

export const NO_TABLES = empty("No tables yet", "Make one with `weirgate table create NAME --stream STREAM`.");

/** @type {Column<Api.Alias>[]} */
const ALIAS_COLUMNS = [
  { title: "Alias", cell: ({ name }) => name },
  {
    title: "Tables",
    look: "wide",
    cell: ({ targets }) => targets.map(({ table, percent }, index) => {
      return [index > 0 && ", ", link(href(["tables", table]), table), percent !== undefined && muted(` ${percent}%`)];
    }),
  },
];

/** @param {Context} context @returns {Page<[{ tables: Api.Table[] }, { aliases: Api.Alias[] }]>} */
export function tablesPage({ lags }) {
  const aliasList = grid({ label: "Aliases", columns: ALIAS_COLUMNS, keyOf: ({ name }) => name });
  const list = grid({
    label: "Tables",
    keyOf: ({ table }) => table,
    nameOf: ({ table }) => table,
    columns: /** @type {Column<Api.Table>[]} */ ([
      { title: "Table", cell: ({ table }) => link(href(["tables", table]), table) },
      { title: "Kind", cell: ({ upsert }) => muted(upsert ? "upsert" : "append") },
      { title: "Stream", cell: ({ stream }) => link(href(["streams", stream]), stream) },
      {
        title: "State",
        cell: ({ stream, table }) => stateBadge(lags()?.byId.get(consumerId("table", stream, table))?.state),
      },
      { title: "Rows", look: "number", cell: ({ rows }) => number(rows) },
      { title: "Rejects", look: "number", cell: ({ rejects }) => flagged(rejects, "warn") },
      { title: "Lost", look: "number", cell: (table) => flagged(gapsOf(table).lost, "bad") },
      { title: "Skipped", look: "number", cell: (table) => flagged(gapsOf(table).skipped, "warn") },
      { title: "Damaged", look: "number", cell: (table) => flagged(gapsOf(table).damaged, "bad") },
      { title: "Lag", look: "number", cell: ({ partitions }) => number(sum(partitions, ({ lag }) => lag)) },
      { title: "Stored", look: "number", cell: ({ bytes }) => size(bytes) },
    ]),
  });
  return {
    title: "Tables",
    load: (signal) => Promise.all([
      call("Tables/ListTables", {}, { signal }),
      call("Tables/ListAliases", {}, { signal }),
    ]),
    view: ([{ tables }, { aliases }]) => [
      heading("Tables", { below: "A table follows a stream, and keeps its records as rows for SQL." }),
      card("All tables", {}, tables.length > 0 ? list(tables) : NO_TABLES),
      aliases.length > 0 && card("Aliases", {}, aliasList(aliases)),
    ],
  };
}
