// A group's held and delayed keys: why each waits, its record, and the buttons that free it.

/** @import { Column } from "./grid.js" */
/** @import { operationButtons } from "./operations.js" */
/** @import { RecordPage } from "./reading.js" */
import { isWaiting } from "./attention.js";
import { inlineKey } from "./bytes.js";
import { h } from "./dom.js";
import { count, duration, number } from "./format.js";
import { grid } from "./grid.js";
import { retry, skip } from "./group-operations.js";
import { Task } from "./loading.js";
import { readDecoded } from "./reading.js";
import { decodeFailureCallout, placeOf, recordButton, recordView } from "./record-view.js";
import { href } from "./routes.js";
import { actions, badge, card, empty, errorText, failure, link, loading, muted } from "./widgets.js";

const PAGE_KEYS = 10;

/** @param {string} stream @param {Api.KeyStatus} status */
export function placeLink(stream, status) {
  return link(href(["streams", stream], { partition: status.partition, from: status.offset }), placeOf(status));
}

/** @param {Api.KeyStatus} status */
const isHeld = (status) => status.state === "KEY_STATE_HELD";

/** The server ranks by what waits behind, which would move buttons under the pointer. */
function steadyOrder(/** @type {Api.KeyStatus} */ a, /** @type {Api.KeyStatus} */ b) {
  return Number(isHeld(b)) - Number(isHeld(a)) || a.partition - b.partition || (a.offset < b.offset ? -1 : 1);
}

/**
 * @param {Api.Group} group as it was when the page was opened
 * @param {ReturnType<typeof operationButtons>} operation
 */
export function waitingKeys(group, operation) {
  /** @type {Task<RecordPage>} */
  const record = new Task();
  let open = "";
  const waiting = () => group.top_keys.filter(isWaiting).sort(steadyOrder);

  /** @param {Api.KeyStatus} status */
  function toggle(status) {
    record.clear();
    open = open === placeOf(status) ? "" : placeOf(status);
    if (!open) return;
    const request = { stream: group.stream, partition: status.partition, from: String(status.offset) };
    record.run((signal) => readDecoded(request, 1, signal));
  }

  function detail() {
    const gone = "If it was redriven, it is among the dead letters.";
    if (record.isRunning) return loading();
    if (record.error) return failure(record.error, record.error.reason === "OFFSET_OUT_OF_RANGE" && gone);
    const found = record.value?.records.find((candidate) => placeOf(candidate) === open);
    if (!found) return empty("The stream no longer has this record", gone);
    return [decodeFailureCallout(record.value?.decodeFailure), recordView(found)];
  }

  /** @param {Api.KeyStatus} status */
  function buttons(status) {
    const place = placeOf(status);
    return actions(
      recordButton(place, open === place, () => toggle(status)),
      operation("Retry", () => retry(group, status), { name: `Retry ${place}` }),
      operation("Skip…", () => skip(group, status), { name: `Skip ${place}` }));
  }

  /** @param {Api.KeyStatus} status */
  function trouble({ error, attempt, retry_in_ms }) {
    const next = retry_in_ms === undefined ? "waits for you" : `next try in ${duration(retry_in_ms)}`;
    return [errorText(error), h("p.muted", {}, `${count(attempt, "failed attempt")} · ${next}`)];
  }

  const list = grid({
    label: "Held and delayed keys",
    pageRows: PAGE_KEYS,
    stacks: true,
    keyOf: placeOf,
    detailOf: (status) => open === placeOf(status) && detail(),
    columns: /** @type {Column<Api.KeyStatus>[]} */ ([
      { title: "State", cell: (status) => (isHeld(status) ? badge("bad", "Held") : badge("warn", "Delayed")) },
      { title: "Key", cell: (status) => inlineKey(status, 40) },
      { title: "Error", look: "wide", cell: trouble },
      { title: "Partition:offset", look: "number", cell: (status) => placeLink(group.stream, status) },
      { title: "Behind it", look: "number", cell: (status) => number(status.waiting) },
      { title: "Actions", look: "buttons", cell: buttons },
    ]),
  });

  waiting().slice(0, 1).forEach(toggle);
  return {
    close: () => record.cancel(),
    /** @param {Api.Group} latest */
    view(latest) {
      group = latest;
      const keys = waiting();
      const total = BigInt(group.progress.held) + BigInt(group.progress.delayed);
      return card("Held and delayed keys",
        {
          note: total > keys.length && `${number(keys.length)} of ${number(total)} are listed.`,
          buttons: total > 1 && [
            operation("Retry all", () => retry(group)),
            operation("Skip all…", () => skip(group), { name: "Skip all" }),
          ],
        },
        keys.length > 0 ? list(keys) : h("p.all-clear", {}, "No key is held or delayed."),
        keys.length === 0 && group.last_error && h("p.inset", {}, muted("Last error: "), errorText(group.last_error)));
    },
  };
}
