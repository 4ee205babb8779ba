/** @import { Column } from "./grid.js" */
/** @import { Context, Page } from "./page.js" */
/** @import { Tone } from "./widgets.js" */
import { call } from "./api.js";
import { cause } from "./attention.js";
import { consumerId, stateBadge, toneOf } from "./consumers.js";
import { h } from "./dom.js";
import { NONE, capitalized, count, cut, duration, enumWords, number, size, someOf, sum } from "./format.js";
import { describeMissing, gapsOf } from "./gaps.js";
import { grid } from "./grid.js";
import { operationButtons } from "./operations.js";
import { rejectsCard } from "./rejects.js";
import { href } from "./routes.js";
import { dropDamaged, togglePause } from "./table-operations.js";
import { badge, callout, card, empty, facts, figures, flagged, heading, link, muted, prose } from "./widgets.js";

const NAME_CHARACTERS = 256;

/** @type {{ [state: string]: Tone | undefined }} */
const TONES = { online: "good", serving: "good", skipped: "warn", loading: "warn", damaged: "bad", unknown: "bad" };

/** @type {{ [envelope: string]: string | undefined }} */
const ENVELOPES = { ENVELOPE_CONNECT: "Kafka Connect", ENVELOPE_DEBEZIUM: "Debezium" };

/** @param {string} state */
const phase = (state) => badge(TONES[state] ?? "plain", capitalized(state));

/** @param {string} text */
const data = (text) => h("span.data", {}, cut(text, NAME_CHARACTERS));

/** @type {Column<Api.Column>[]} */
const COLUMN_COLUMNS = [
  { title: "Name", cell: ({ name }) => data(name) },
  { title: "Type", look: "wide", cell: ({ type }) => muted(data(type)) },
];

/** @type {Column<Api.Segment>[]} */
const SEGMENT_COLUMNS = [
  { title: "Partition", look: "number", cell: ({ partition }) => String(partition) },
  { title: "State", cell: ({ state }) => phase(enumWords(state, "SEGMENT_STATE")) },
  { title: "Start", look: "number", cell: ({ start }) => String(start) },
  { title: "End", look: "number", cell: ({ end }) => String(end) },
  { title: "Rows", look: "number", cell: ({ rows }) => number(rows) },
  { title: "Rejects", look: "number", cell: ({ rejects }) => flagged(rejects, "warn") },
  { title: "Size", look: "number", cell: ({ file, bytes }) => (file ? size(bytes) : NONE) },
  {
    title: "Copies",
    cell: ({ replicas }) => someOf(replicas.map(({ node, source }) => `${node} (${enumWords(source, "COPY_SOURCE")})`)),
  },
  { title: "File", cell: ({ file }) => h("span.data.muted", { title: file }, file.split("/").at(-1)) },
];

/** @type {Column<Api.Replica>[]} */
const REPLICA_COLUMNS = [
  { title: "Partition", look: "number", cell: ({ partition }) => String(partition) },
  { title: "Node", cell: ({ node }) => node },
  {
    title: "State",
    look: "wide",
    cell: ({ state, reason }) => [phase(enumWords(state, "REPLICA_STATE")), " ", prose(reason)],
  },
  { title: "Position", look: "number", cell: ({ position }) => String(position ?? NONE) },
  { title: "Lag", look: "number", cell: ({ lag }) => (lag === undefined ? "unknown" : number(lag)) },
  { title: "Report age", look: "number", cell: ({ report_age_ms }) => duration(report_age_ms) },
];

/** @param {Api.Table} table */
function settingsCard({ settings, upsert, primary_key, version_column, null_markers, envelope, schema_file }) {
  const limits = [count(settings.segment_rows, "row"), size(settings.segment_bytes), duration(settings.segment_age_ms)];
  return card("Settings", { note: prose("`weirgate table set` changes them.") },
    facts(
      ["Kind", upsert ? "upsert" : "append"],
      upsert && ["Key", primary_key.length > 0 ? data(primary_key.join(", ")) : "the record's"],
      version_column !== "" && ["Version column", data(version_column)],
      null_markers.length > 0 && ["Null in CSV", data(null_markers.map((text) => JSON.stringify(text)).join(", "))],
      ["Envelope", ENVELOPES[envelope] ?? "none"],
      schema_file !== "" && ["Schema file", data(schema_file)],
      ["Evolves", settings.evolve ? "yes" : "no"],
      ["Sealed at", limits.join(", ")],
      ["Segments kept", settings.max_age_ms ? duration(settings.max_age_ms) : "unlimited"],
      ["Replicas", number(settings.replicas)],
      ["Staleness", settings.staleness],
      ["On loss", enumWords(settings.on_loss, "ON_LOSS")],
      ["On reject", enumWords(settings.on_reject, "ON_REJECT")]));
}

/** @param {Api.Table} table */
function unknownFields({ unknown_fields }) {
  return unknown_fields.length > 0 && h("p.inset", {}, muted("Fields that have no column: "),
    unknown_fields.map(({ name, records }, index) => [index > 0 && ", ", data(name), muted(` in ${number(records)}`)]));
}

/**
 * @param {Context} context @param {string} name
 * @returns {Page<[Api.Table, { segments: Api.Segment[] }, { replicas: Api.Replica[] }]>}
 */
export function tablePage({ lags, refresh }, name) {
  const operation = operationButtons(refresh);
  const rejects = rejectsCard(name, operation);
  const columnList = grid({ label: "Columns", columns: COLUMN_COLUMNS, nameOf: (column) => column.name });
  const segmentList = grid({ label: "Segments", columns: SEGMENT_COLUMNS, keyOf: (s) => `${s.partition}:${s.start}` });
  const replicaList = grid({ label: "Replicas", columns: REPLICA_COLUMNS, keyOf: (r) => `${r.partition}:${r.node}` });
  return {
    title: name,
    close: rejects.close,
    load: (signal) => Promise.all([
      call("Tables/GetTable", { table: name }, { signal }),
      call("Tables/ListSegments", { table: name }, { signal }),
      call("Tables/ListReplicas", { table: name }, { signal }),
    ]),
    view([table, { segments }, { replicas }]) {
      const consumer = lags()?.byId.get(consumerId("table", table.stream, name));
      const { lost, skipped, damaged } = gapsOf(table);
      const missing = describeMissing(table);
      const damagedSegments = segments.filter(({ state }) => state === "SEGMENT_STATE_DAMAGED");
      const giveUp = damagedSegments.length > 0
        && operation("Give up damaged segments", () => dropDamaged(table, damagedSegments));
      return [
        heading(name, {
          above: [link(href(["tables"]), "Tables"), " / ", link(href(["streams", table.stream]), table.stream)],
          beside: stateBadge(consumer?.state),
          buttons: [
            operation(table.paused ? "Resume" : "Pause", () => togglePause(table), { key: "pause" }),
            h("a.button.primary", { href: href(["sql"], { table: name }) }, "Query"),
          ],
        }),
        consumer && consumer.state !== "ok" && callout(toneOf(consumer.state), cause(consumer, undefined)),
        missing.length > 0 && callout("warn", h("strong", {}, "Rows are missing"), h("p", {}, missing.join(" "))),
        figures(
          ["Rows", number(table.rows)],
          ["Lag", number(sum(table.partitions, ({ lag }) => lag))],
          ["Rejects", flagged(table.rejects, "warn")],
          lost > 0 && ["Lost", flagged(lost, "bad")],
          skipped > 0 && ["Skipped", flagged(skipped, "warn")],
          damaged > 0 && ["Damaged", flagged(damaged, "bad")],
          ["Stored segments", number(table.segments)],
          ["Stored size", size(table.bytes)]),
        h("div.pair", {}, card("Columns", {}, columnList(table.columns), unknownFields(table)), settingsCard(table)),
        rejects.view(table),
        card("Segments", { buttons: giveUp },
          segments.length > 0 ? segmentList(segments) : empty("Nothing has been read yet")),
        card("Replicas", {},
          replicas.length > 0
            ? replicaList(replicas)
            : empty("No node holds this table", "On Kafka, a node needs `--store` to hold replicas.")),
      ];
    },
  };
}
