// A table of groups, tables and cursors, with how far behind each is.

/** @import { Consumer } from "./consumers.js" */
/** @import { Column } from "./grid.js" */
import { stateBadge } from "./consumers.js";
import { duration, number, rate } from "./format.js";
import { grid } from "./grid.js";
import { consumerHref, href } from "./routes.js";
import { link, muted } from "./widgets.js";

/** @type {Column<Consumer>[]} */
const COLUMNS = [
  { title: "Name", cell: (consumer) => link(consumerHref(consumer), consumer.name) },
  { title: "Kind", cell: ({ kind }) => muted(kind) },
  { title: "Stream", cell: ({ stream }) => link(href(["streams", stream]), stream) },
  { title: "State", cell: ({ state }) => stateBadge(state) },
  { title: "Lag", look: "number", cell: ({ lag }) => number(lag) },
  { title: "Oldest", look: "number", cell: ({ oldestAgeMs }) => duration(oldestAgeMs) },
  { title: "Rate", look: "number", cell: (consumer) => rate(consumer.rate) },
];

export function consumerGrid() {
  return grid({ label: "Consumers", columns: COLUMNS, keyOf: ({ id }) => id, nameOf: ({ id }) => id });
}
