/** @import { Column } from "./grid.js" */
/** @import { Page } from "./page.js" */
import { call } from "./api.js";
import { NONE, someOf } from "./format.js";
import { grid } from "./grid.js";
import { badge, card, heading } from "./widgets.js";

const SHARDS_LISTED = 32;

/** @param {Api.Node} node */
function state({ alive, joining }) {
  return joining ? badge("warn", "Joining") : alive ? badge("good", "Alive") : badge("bad", "Dead");
}

/** @type {Column<Api.Node>[]} */
const COLUMNS = [
  { title: "Node", cell: ({ node }) => node },
  { title: "State", cell: state },
  { title: "Address", cell: ({ address }) => address || NONE },
  { title: "Holds tables", cell: ({ has_store }) => (has_store ? "yes" : "no, it lacks the store") },
  { title: "Shards", cell: ({ shards }) => someOf(shards.map(String), SHARDS_LISTED) || NONE },
];

/** @returns {Page<{ nodes: Api.Node[] }>} */
export function nodesPage() {
  const list = grid({ label: "Nodes", columns: COLUMNS, keyOf: ({ node }) => node, nameOf: ({ node }) => node });
  return {
    title: "Nodes",
    load: (signal) => call("Nodes/ListNodes", {}, { signal }),
    view: ({ nodes }) => [
      heading("Nodes", { below: "On Kafka, nodes share the work. The built-in log has one." }),
      card("All nodes", { note: "Those that are alive, and those that died lately." }, list(nodes)),
    ],
  };
}
