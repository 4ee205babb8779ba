/** @import { Column } from "./grid.js" */
/** @import { Context, Page } from "./page.js" */
import { call } from "./api.js";
import { consumerId, stateBadge } from "./consumers.js";
import { number } from "./format.js";
import { grid } from "./grid.js";
import { href } from "./routes.js";
import { card, empty, flagged, heading, link } from "./widgets.js";

/** Of a group, or of one of its partitions. @type {Column<{ progress: Api.Progress }>[]} */
export const PROGRESS_COLUMNS = [
  { title: "Lag", look: "number", cell: ({ progress }) => number(progress.lag) },
  { title: "Running", look: "number", cell: ({ progress }) => number(progress.running) },
  { title: "Held", look: "number", cell: ({ progress }) => flagged(progress.held, "bad") },
  { title: "Delayed", look: "number", cell: ({ progress }) => flagged(progress.delayed, "warn") },
  { title: "Dead letters", look: "number", cell: ({ progress }) => flagged(progress.dead, "plain") },
];

/** @param {Context} context @returns {Page<{ groups: Api.Group[] }>} */
export function groupsPage({ lags }) {
  const idOf = (/** @type {Api.Group} */ { stream, group }) => consumerId("group", stream, group);
  const list = grid({
    label: "Groups",
    keyOf: idOf,
    nameOf: ({ stream, group }) => `${stream} ${group}`,
    columns: /** @type {Column<Api.Group>[]} */ ([
      { title: "Group", cell: ({ stream, group }) => link(href(["groups", stream, group]), group) },
      { title: "Stream", cell: ({ stream }) => link(href(["streams", stream]), stream) },
      { title: "State", cell: (group) => stateBadge(lags()?.byId.get(idOf(group))?.state) },
      { title: "Readers", look: "number", cell: ({ readers }) => number(readers) },
      ...PROGRESS_COLUMNS,
    ]),
  });
  return {
    title: "Groups",
    load: (signal) => call("Groups/ListGroups", {}, { signal }),
    view: ({ groups }) => [
      heading("Groups", { below: "A group shares a stream's records among its readers." }),
      card("All groups", {},
        groups.length > 0 ? list(groups) : empty("No groups yet", "`weirgate work STREAM -- COMMAND` makes one.")),
    ],
  };
}
