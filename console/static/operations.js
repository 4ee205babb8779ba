// What happens around a button that changes something: the question before, and the report after.

/** @import { Child } from "./dom.js" */
import { ApiError } from "./api.js";
import { h, redraw } from "./dom.js";
import { actions, button, callout, failure } from "./widgets.js";

const REPORT_MS = 8000;

/** @type {{ title: string, body: Child, verb: string, answer: (isAgreed: boolean) => void } | undefined} */
let question;
/** @type {string | ApiError | undefined} */
let report;
let reportTimer = 0;

const dialog = () => /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));

/** @param {string} title @param {Child} body what will happen @param {string} verb @returns {Promise<boolean>} */
export function ask(title, body, verb) {
  return new Promise((answer) => {
    question?.answer(false);
    question = { title, body, verb, answer };
    redraw();
    queueMicrotask(() => dialog().showModal());
  });
}

/** @param {boolean} isAgreed */
function settle(isAgreed) {
  question?.answer(isAgreed);
  question = undefined;
  dialog().close();
}

/** An error stays until it is dismissed. @param {string | ApiError | undefined} outcome */
function tell(outcome) {
  report = outcome;
  clearTimeout(reportTimer);
  if (typeof outcome === "string") reportTimer = setTimeout(() => tell(undefined), REPORT_MS);
  redraw({ unasked: outcome === undefined });
}

/** Answers no, if a question is open. */
export const decline = () => question && settle(false);

/** A browser may close the dialog with no `cancel` event. */
const onclose = () => dialog().open || decline();

/**
 * Gives the function that draws a page's buttons. Each is off while its operation runs.
 * @param {() => void} refresh
 */
export function operationButtons(refresh) {
  /** @type {Set<string>} */
  const running = new Set();
  /**
   * @param {string} label
   * @param {() => Promise<string | undefined>} operate gives its report, or nothing if it was called off
   * @param {{ name?: string, key?: string, look?: "primary", off?: boolean }} [options] `name` is the label in full
   */
  return (label, operate, { name = label, key, look, off } = {}) => {
    async function press() {
      running.add(name);
      tell(undefined);
      tell(await operate().catch(ApiError.from));
      running.delete(name);
      redraw();
      refresh();
    }
    return button(label, press, { key: key ?? name, look, off: off || running.has(name), "aria-label": name });
  };
}

export function operationsView() {
  const dismiss = button("Dismiss", () => tell(undefined));
  return [
    h("dialog", { "aria-labelledby": "question", "aria-describedby": "effect", oncancel: decline, onclose },
      question && [
        h("h2", { id: "question" }, question.title),
        h("div", { id: "effect" }, question.body),
        actions(
          button("Cancel", decline, { autofocus: true }),
          button(question.verb, () => settle(true), { look: "danger" })),
      ]),
    h("div.report", { role: "status" },
      report instanceof ApiError ? failure(report, dismiss) : report && callout("good", report)),
  ];
}
