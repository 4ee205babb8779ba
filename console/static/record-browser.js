// The form that chooses records of a stream, and the pages that it finds.

/** @import { ReadRequest, RecordPage } from "./reading.js" */
/** @import { PlacedRecord } from "./record-list.js" */
import { byteLength, inlineBytes, textBytes } from "./bytes.js";
import { h } from "./dom.js";
import { count, size } from "./format.js";
import { PAGE_ROWS } from "./grid.js";
import { Task } from "./loading.js";
import { readBytes, readDecoded } from "./reading.js";
import { recordList } from "./record-list.js";
import { decodeFailureCallout } from "./record-view.js";
import { href } from "./routes.js";
import { actions, button, card, empty, failure, field, input, loading, muted, prose } from "./widgets.js";

const POSITIONS = "A position is `start`, `end-10`, an offset, `@-2h` or `@2026-01-31T09:00:00Z`.";
const DECODED = "Records that have schemas are shown, and sized, as JSON.";
const AS_STORED = "Records are shown as they are stored.";
const KEY_SEARCH_ADVICE = "A search by key needs the schema registry if the keys have schemas. Try it with no key.";

/** @param {PlacedRecord} record */
const deadLetterError = (record) => record.headers.findLast((header) => header.name === "weirgate-error");

/** @param {Api.Stream} stream as it was when the page was opened @param {URLSearchParams} query */
export function recordBrowser(stream, query) {
  const choice = { from: "", partition: "", key: "", ...Object.fromEntries(query) };
  /** This is the choice that was last read. The form may have changed since. */
  let submitted = { ...choice };
  let showsBytes = query.get("show") === "bytes";
  /** @type {Task<RecordPage>} */
  const page = new Task();
  /** The requests of the pages so far. The last is the one that is shown. @type {ReadRequest[]} */
  let trail = [];
  const plainList = recordList("Records", [
    { title: "Size", look: "number", cell: ({ value }) => value !== undefined && muted(size(byteLength(value))) },
  ]);
  const letterList = recordList("Records", [
    { title: "Error", look: "wide", cell: (record) => inlineBytes(deadLetterError(record)?.value) },
  ]);

  /** @param {ReadRequest[]} requests */
  function show(requests) {
    trail = requests;
    const readRecords = showsBytes ? readBytes : readDecoded;
    page.run((signal) => readRecords(requests[requests.length - 1], PAGE_ROWS, signal));
  }

  function read() {
    const partition = choice.partition === "" ? undefined : Number(choice.partition);
    const each = Math.max(1, Math.floor(PAGE_ROWS / (partition === undefined ? stream.partitions.length : 1)));
    const from = choice.from.trim() || (choice.key ? "start" : `end-${each}`);
    show([{ stream: stream.stream, from, partition, key: choice.key ? textBytes(choice.key) : undefined }]);
  }

  function updateAddress() {
    history.replaceState(null, "", href(["streams", stream.stream], { ...submitted, show: showsBytes ? "bytes" : "" }));
  }

  function onsubmit() {
    submitted = { ...choice };
    updateAddress();
    read();
  }

  function toggleBytes() {
    showsBytes = !showsBytes;
    updateAddress();
    show(trail);
  }

  /** The page before: one that was seen, or else, within one partition, the offsets before the first. */
  function previous() {
    if (trail.length > 1) return trail.slice(0, -1);
    const first = page.value?.records[0];
    const isOnePartition = trail[0].partition !== undefined || stream.partitions.length === 1;
    const start = first && stream.partitions[first.partition]?.start;
    if (!first || start === undefined || !isOnePartition || trail[0].key !== undefined || first.offset <= start) return;
    const from = BigInt(first.offset) - BigInt(PAGE_ROWS);
    return [{ ...trail[0], from: String(from > start ? from : start) }];
  }

  /** @param {keyof typeof choice} name */
  function bound(name) {
    return { value: choice[name], oninput: (/** @type {any} */ event) => (choice[name] = event.target.value) };
  }

  function found() {
    const isSearch = trail[0].key !== undefined;
    if (page.error) return failure(page.error, isSearch && page.error.reason === "UNAVAILABLE" && KEY_SEARCH_ADVICE);
    if (!page.value) return loading();
    const { records, rest, decodeFailure } = page.value;
    const before = previous();
    return [
      decodeFailureCallout(decodeFailure),
      records.length > 0
        ? (records.every(deadLetterError) ? letterList : plainList)(records)
        : rest
          ? empty("None found so far", "Next searches on from here.")
          : empty("No records here", "Try the position `start`, or write some with `weirgate produce`."),
      h("div.pager", {},
        h("span.muted", { role: "status" }, page.isRunning ? "Reading…" : count(records.length, "record")),
        actions(
          button("Previous", () => before && show(before), { off: !before || page.isRunning }),
          button("Next", () => rest && show([...trail, rest]), { off: !rest || page.isRunning }))),
    ];
  }

  read();
  return {
    close: () => page.cancel(),
    /** @param {Api.Stream} latest */
    view(latest) {
      stream = latest;
      const max = stream.partitions.length - 1;
      const note = prose(`${POSITIONS} ${showsBytes ? AS_STORED : DECODED}`);
      const buttons = button(showsBytes ? "Show decoded" : "Show bytes", toggleBytes);
      return card("Records", { note, buttons },
        h("form.fields", { onsubmit },
          field("Position", input({ placeholder: choice.key ? "start" : "the latest", ...bound("from") })),
          field("Partition", input({ type: "number", min: 0, max, placeholder: "all", ...bound("partition") })),
          field("Key", input({ placeholder: '7, {"id":7} or base64:…', ...bound("key") })),
          h("button.button.primary", {}, "Read")),
        found());
    },
  };
}
