/** @import { Context, Page } from "./page.js" */
import { ApiError, call } from "./api.js";
import { consumerItem, deadLettersItem, deadNodeItem, missingRowsItem, rejectsItem } from "./attention.js";
import { lagCharts } from "./charts.js";
import { consumerGrid } from "./consumer-grid.js";
import { LAG_LINES, consumerId } from "./consumers.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { describeMissing } from "./gaps.js";
import { NO_STREAMS } from "./streams-page.js";
import { callout, card, empty, failure, heading, loading } from "./widgets.js";

const ITEMS = 12;
const KEYS_OF_AN_ITEM = 2;

/** One list that cannot be had must not hide the rest, least of all when something is wrong. */
async function loadOverview(/** @type {AbortSignal} */ signal) {
  /** @type {ApiError[]} */
  const errors = [];
  const note = (/** @type {unknown} */ error) => void errors.push(ApiError.from(error));
  const [{ streams }, groups, tables, nodes] = await Promise.all([
    call("Streams/ListStreams", {}, { signal }),
    call("Groups/ListGroups", {}, { signal }).catch(note),
    call("Tables/ListTables", {}, { signal }).catch(note),
    call("Nodes/ListNodes", {}, { signal }).catch(note),
  ]);
  const failing = groups?.groups.filter(({ progress }) => progress.held > 0 || progress.delayed > 0) ?? [];
  failing.sort((a, b) => Number(b.progress.held > 0) - Number(a.progress.held > 0));
  await Promise.all(failing.slice(0, ITEMS).map(async (listed) => {
    const request = { stream: listed.stream, group: listed.group, top_keys: KEYS_OF_AN_ITEM };
    Object.assign(listed, await call("Groups/GetGroup", request, { signal }).catch(note));
  }));
  return { streams, groups: groups?.groups ?? [], tables: tables?.tables ?? [], nodes: nodes?.nodes ?? [], errors };
}

/** @param {Context} context @returns {Page<Awaited<ReturnType<typeof loadOverview>>>} */
export function overviewPage({ lags }) {
  const charts = lagCharts();
  const consumers = consumerGrid();
  return {
    title: "Overview",
    load: loadOverview,
    view({ streams, groups, tables, nodes, errors }) {
      if (streams.length === 0 && tables.length === 0) return [heading("Overview"), NO_STREAMS];
      const report = lags();
      if (!report) return [heading("Overview"), errors.length === 0 && loading()];
      const groupsById = new Map(groups.map((group) => [consumerId("group", group.stream, group.group), group]));
      const items = [
        ...nodes.filter(({ alive }) => !alive).map((node) => () => deadNodeItem(node)),
        ...report.troubled.map((consumer) => () => consumerItem(consumer, groupsById.get(consumer.id))),
        ...tables.filter((table) => describeMissing(table).length > 0).map((table) => () => missingRowsItem(table)),
        ...tables.filter(({ rejects }) => rejects > 0).map((table) => () => rejectsItem(table)),
        ...groups.filter(({ progress }) => progress.dead > 0).map((group) => () => deadLettersItem(group)),
      ];
      const counts = [count(streams.length, "stream"), count(groups.length, "group"), count(tables.length, "table")];
      const note = items.length > ITEMS && `The worst ${ITEMS} of ${number(items.length)}`;
      return [
        heading("Overview", { below: [...counts, count(nodes.length, "node")].join(" · ") }),
        errors.length > 0 && failure(errors[0], "This page may be missing something."),
        report.isCut && callout("warn", `Only the first ${number(LAG_LINES)} lines of the lag report are counted.`),
        card("Needs attention", { note },
          items.length > 0
            ? h("ul.attention", {}, items.slice(0, ITEMS).map((draw) => draw()))
            : h("p.all-clear", {}, "Nothing is stuck.")),
        charts(report.all),
        card("Consumers", {},
          report.all.length > 0
            ? consumers(report.all)
            : empty("Nothing reads these streams yet", "Start workers with `weirgate work STREAM -- COMMAND`.")),
      ];
    },
  };
}
