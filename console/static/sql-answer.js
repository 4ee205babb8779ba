// Runs a query, and shows a bounded part of its answer with how fresh and how complete it is.

/** @import { Column } from "./grid.js" */
import { responses } from "./api.js";
import { marker } from "./bytes.js";
import { h } from "./dom.js";
import { count, cut, duration, number, someOf, timestamp } from "./format.js";
import { grid } from "./grid.js";
import { valuesOf } from "./json.js";
import { href } from "./routes.js";
import { callout, card, empty, facts, flagged, link } from "./widgets.js";

const ROWS = 1000;
const COLUMNS = 100;
const CELL_CHARACTERS = 2000;
const ANSWER_CHARACTERS = 8 * 1024 * 1024;
const MARK_CHARACTERS = 2000;

/** A number stays as the server wrote it, so that no digit is lost. @param {string | undefined} json */
function cellOf(json = "null") {
  if (json === "null") return marker("null");
  const text = json.startsWith('"') ? JSON.parse(json) : json;
  if (text === "") return marker("empty");
  return h("span.data", {}, text.slice(0, CELL_CHARACTERS), text.length > CELL_CHARACTERS && marker("…"));
}

/** @param {object} request @param {AbortSignal} signal */
export async function runQuery(request, signal) {
  const began = performance.now();
  /** @type {Api.Column[]} */
  let columns = [];
  /** @type {Api.Freshness | undefined} */
  let freshness;
  /** @type {string[][]} */
  const rows = [];
  let characters = 0;
  let isCut = false;
  reading: for await (const response of responses("Tables/Query", request, { signal })) {
    if (response.columns.length > 0) ({ columns, freshness } = response);
    for (const line of response.rows.split("\n").slice(0, -1)) {
      isCut = rows.length >= ROWS || characters >= ANSWER_CHARACTERS;
      if (isCut) break reading;
      characters += line.length;
      rows.push(valuesOf(line).slice(0, COLUMNS));
    }
  }
  const list = grid({ label: "Rows", columns: columns.slice(0, COLUMNS).map(gridColumn) });
  return { columns, freshness, rows, isCut, list, tookMs: performance.now() - began };
}

/** @param {Api.Column} column @param {number} index @returns {Column<string[]>} */
function gridColumn({ name, type }, index) {
  return {
    title: [h("span.data", {}, cut(name, 100)), " ", h("span.type", {}, cut(type, 40))],
    look: /^(INTEGER|BIGINT|DOUBLE|DECIMAL)[^[]*$/.test(type) ? "number" : undefined,
    cell: (row) => cellOf(row[index]),
  };
}

/** @param {Api.Freshness} freshness */
const staleness = ({ staleness_ms }) => (staleness_ms === undefined ? "unknown" : duration(staleness_ms));

/** Only the server can say that an answer is complete. @param {Api.Freshness} freshness */
function freshnessNote({ complete, complete_as_of }) {
  if (complete_as_of === undefined) return "How fresh this answer is could not be proved.";
  const time = `${timestamp(complete_as_of)} UTC`;
  if (complete) return `The answer has all that was written before ${time}.`;
  return `The answer is as of ${time}, and is ${complete === false ? "incomplete" : "not known to be complete"}.`;
}

/** Says what an incomplete answer lacks, and where to look. @param {Api.Freshness} freshness */
function incompleteCallout({ rejected, missing, tables }) {
  const causes = [
    rejected > 0 && `${count(rejected, "record")} that did not fit`,
    missing > 0 && `${count(missing, "offset")} lost or skipped`,
  ].filter(Boolean);
  return callout("warn",
    h("strong", {}, "This answer is incomplete"),
    h("p", {},
      causes.length > 0 ? `It lacks ${causes.join(", and ")}.` : "A node could not say whether it lacks records.",
      rejected > 0 ? " See the rejects of " : " See ",
      tables.map((table, index) => [index > 0 && ", ", link(href(["tables", table]), table)]), "."));
}

/** @param {Api.Freshness} freshness */
function freshnessCard(freshness) {
  const { lag, newest_record, rejected, missing, uncommitted, tables, nodes, mark } = freshness;
  return card("Freshness", { note: freshnessNote(freshness) },
    facts(
      ["Staleness", staleness(freshness)],
      ["Offsets not read", lag === undefined ? "unknown" : flagged(lag, "warn")],
      rejected > 0 && ["Records rejected", flagged(rejected, "warn")],
      missing > 0 && ["Offsets missing", flagged(missing, "bad")],
      uncommitted > 0 && ["Uncommitted", flagged(uncommitted, "warn")],
      ["Newest record (UTC)", timestamp(newest_record)],
      ["Tables", someOf(tables)],
      ["Nodes", someOf(nodes)],
      ["Mark", mark.length > MARK_CHARACTERS ? "too long to show" : h("span.data", {}, mark)]));
}

/** @param {Awaited<ReturnType<typeof runQuery>>} answer */
export function answerView({ columns, freshness, rows, isCut, list, tookMs }) {
  const isOfTables = freshness !== undefined && freshness.tables.length > 0;
  const isIncomplete = isOfTables && freshness.complete === false;
  const note = [
    isCut ? `The first ${count(rows.length, "row")}; there are more` : count(rows.length, "row"),
    columns.length > COLUMNS && `the first ${COLUMNS} of ${number(columns.length)} columns`,
    isIncomplete && "incomplete",
    `took ${duration(tookMs)}`,
    isOfTables && `staleness ${staleness(freshness)}`,
  ];
  return [
    isIncomplete && incompleteCallout(freshness),
    card("Answer", { note: h("span", { role: "status" }, note.filter(Boolean).join(" · ")) },
      h("div.answer", {}, rows.length > 0 ? list(rows) : empty("No rows"))),
    isOfTables && freshnessCard(freshness),
  ];
}
