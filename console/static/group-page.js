/** @import { Column } from "./grid.js" */
/** @import { Context, Page } from "./page.js" */
import { call } from "./api.js";
import { cause, isWaiting } from "./attention.js";
import { inlineKey } from "./bytes.js";
import { lagCharts } from "./charts.js";
import { consumerId, stateBadge, toneOf } from "./consumers.js";
import { h } from "./dom.js";
import { capitalized, duration, enumWords, number, rate } from "./format.js";
import { grid } from "./grid.js";
import { redrive, togglePause } from "./group-operations.js";
import { PROGRESS_COLUMNS } from "./groups-page.js";
import { operationButtons } from "./operations.js";
import { placeOf } from "./record-view.js";
import { href } from "./routes.js";
import { placeLink, waitingKeys } from "./waiting-keys.js";
import { badge, callout, card, facts, figures, flagged, heading, link, prose } from "./widgets.js";

/** Each costs the server a read at every poll. */
const TOP_KEYS = 100;

/** @type {Column<Api.GroupPartition>[]} */
const PARTITION_COLUMNS = [
  { title: "Partition", look: "number", cell: ({ partition }) => String(partition) },
  { title: "Condition", look: "wide", cell: condition },
  { title: "Floor", look: "number", cell: ({ floor }) => String(floor) },
  { title: "End", look: "number", cell: ({ end }) => String(end) },
  ...PROGRESS_COLUMNS,
  { title: "Rate", look: "number", cell: ({ pace }) => rate(pace?.rate) },
];

/** @param {Api.GroupPartition} partition */
function condition(partition) {
  const words = enumWords(partition.condition, "CONDITION");
  const isPlainlyOk = words === "ok" && partition.progress.held <= 0;
  const label = words !== "ok" ? capitalized(words) : isPlainlyOk ? "OK" : "Held";
  const mirror = partition.mirror_error && ` Its mirror is behind: ${partition.mirror_error}`;
  const tone = isPlainlyOk ? "good" : words === "waiting" ? "warn" : "bad";
  return [badge(tone, label), " ", prose(partition.reason + mirror)];
}

/** @param {Api.GroupPartition} partition */
const isTroubled = ({ condition, progress }) => condition !== "CONDITION_OK" || progress.held > 0;

/** @param {Api.GroupSettings} settings */
function settingsCard(settings) {
  return card("Settings", { note: prose("`weirgate group set` changes them.") },
    facts(
      ["Order", enumWords(settings.order, "ORDER")],
      ["Attempts", settings.attempts === 0 ? "unlimited" : number(settings.attempts)],
      ["Backoff", duration(settings.backoff_ms)],
      ["On failure", enumWords(settings.on_failure, "ON_FAILURE")],
      ["Lease", duration(settings.lease_ms)],
      ["On loss", enumWords(settings.on_loss, "ON_LOSS")],
      ["In flight a partition", number(settings.partition_in_flight)],
      settings.kafka_group !== undefined && ["Kafka group", settings.kafka_group]));
}

/** @param {Context} context @param {string} stream @param {string} name @returns {Page<Api.Group>} */
export function groupPage({ lags, refresh }, stream, name) {
  const operation = operationButtons(refresh);
  const charts = lagCharts();
  /** @type {ReturnType<typeof waitingKeys> | undefined} */
  let keys;
  const partitions = grid({ label: "Partitions", columns: PARTITION_COLUMNS, keyOf: ({ partition }) => partition });
  const running = grid({
    label: "Running keys",
    pageRows: 5,
    keyOf: placeOf,
    columns: /** @type {Column<Api.KeyStatus>[]} */ ([
      { title: "Key", look: "wide", cell: (status) => inlineKey(status) },
      { title: "Partition:offset", look: "number", cell: (status) => placeLink(stream, status) },
      { title: "Behind it", look: "number", cell: ({ waiting }) => number(waiting) },
    ]),
  });

  /** @param {Api.Group} group */
  function deadLettersCard(group) {
    const { dead, dead_total, redriving } = group.progress;
    const letters = group.settings.dead_letter;
    const buttons = [
      dead_total > 0 && h("a.button", { href: href(["streams", letters]) }, "Read dead letters"),
      operation("Redrive…", () => redrive(group), { name: "Redrive", off: dead <= 0 }),
    ];
    return card("Dead letters", { buttons },
      facts(
        ["Not redriven", number(dead)],
        ["Being redriven", number(redriving)],
        ["Ever written", number(dead_total)],
        ["Stream", letters]));
  }

  return {
    title: `${name} on ${stream}`,
    load: (signal) => call("Groups/GetGroup", { stream, group: name, top_keys: TOP_KEYS }, { signal }),
    close: () => keys?.close(),
    view(group) {
      const { progress } = group;
      const consumer = lags()?.byId.get(consumerId("group", stream, name));
      const runningKeys = group.top_keys.filter((status) => !isWaiting(status));
      // Held and delayed keys have a card that says it better.
      const isToBeExplained = consumer && consumer.state !== "ok" && consumer.state !== "held"
        && !(consumer.state === "retrying" && progress.delayed > 0);
      keys ??= waitingKeys(group, operation);
      return [
        heading(name, {
          above: [link(href(["groups"]), "Groups"), " / ", link(href(["streams", stream]), stream)],
          beside: stateBadge(consumer?.state),
          buttons: operation(group.paused ? "Resume" : "Pause", () => togglePause(group), {
            key: "pause",
            look: group.paused ? "primary" : undefined,
          }),
        }),
        isToBeExplained && callout(toneOf(consumer.state), cause(consumer, group)),
        figures(
          ["Lag", number(progress.lag)],
          ["Oldest", duration(group.oldest_age_ms)],
          ["Readers", number(group.readers)],
          ["Runnable", number(progress.runnable)],
          ["Runnable keys", number(progress.runnable_keys)],
          ["Running", number(progress.running)],
          ["Held", flagged(progress.held, "bad")],
          ["Delayed", flagged(progress.delayed, "warn")],
          progress.redriven > 0 && ["Redriven", number(progress.redriven)],
          progress.lost > 0 && ["Lost", flagged(progress.lost, "bad")],
          progress.dropped > 0 && ["Dropped", flagged(progress.dropped, "warn")]),
        keys.view(group),
        deadLettersCard(group),
        charts(consumer ? [consumer] : []),
        card("Partitions", { note: "Those in trouble come first. The floor is the first unfinished offset." },
          partitions(group.partitions.toSorted((a, b) => Number(isTroubled(b)) - Number(isTroubled(a))))),
        settingsCard(group.settings),
        // It is last, since its length changes at every poll.
        card("Running keys", { note: "Those with the most records behind them." },
          runningKeys.length > 0 ? running(runningKeys) : h("p.inset.muted", {}, "None just now.")),
      ];
    },
  };
}
