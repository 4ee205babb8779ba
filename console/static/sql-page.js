/** @import { Attributes } from "./dom.js" */
/** @import { Context, Page } from "./page.js" */
import { call } from "./api.js";
import { h } from "./dom.js";
import { cut, number, parseDuration, someOf } from "./format.js";
import { isJson } from "./json.js";
import { Task } from "./loading.js";
import { answerView, runQuery } from "./sql-answer.js";
import { NO_TABLES } from "./tables-page.js";
import { actions, button, card, failure, field, heading, input, muted } from "./widgets.js";

const PARAMETERS = 32;
const TABLES_LISTED = 50;
const COLUMNS_LISTED = 30;
const DURATION = { pattern: "\\d+(ms|s|m|h)", title: "A length of time, such as 500ms, 10s or 5m" };

/** It outlives the page, so that a look at a table does not lose the query. @type {{ [field: string]: string }} */
const draft = { sql: "" };

/** @param {string} table */
const firstRows = (table) => `SELECT * FROM "${table.replaceAll('"', '""')}" LIMIT 100`;

/** `$1` up to the greatest that the query has outside its quotes and comments. */
function parameterNames() {
  const bare = draft.sql.replace(/'[^']*'|"[^"]*"|--.*|\/\*[^]*?\*\//g, "");
  const greatest = (bare.match(/\$\d+/g) ?? []).reduce((most, name) => Math.max(most, Number(name.slice(1))), 0);
  return Array.from({ length: Math.min(greatest, PARAMETERS) }, (_, index) => `$${index + 1}`);
}

/** What is typed goes as it is if it is a JSON scalar, and else as a string. */
const parameterJson = (typed = "") => (isJson(typed) && !/^\s*[{[]/.test(typed) ? typed : JSON.stringify(typed));

function request() {
  return {
    sql: draft.sql,
    params: parameterNames().map((name) => parameterJson(draft[name])),
    timeout_ms: parseDuration(draft.timeout ?? ""),
    bound: {
      staleness: draft.staleness?.trim(),
      max_lag: draft.maxLag || undefined,
      after: draft.after?.trim(),
      wait_ms: parseDuration(draft.wait ?? ""),
    },
  };
}

/** @param {string} name @returns {Attributes} */
const bound = (name) => ({ value: draft[name], oninput: (event) => (draft[name] = event.target.value) });

/** @param {KeyboardEvent & { currentTarget: HTMLFormElement }} event */
function onkeydown(event) {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  event.currentTarget.requestSubmit();
}

/** @param {Api.Table[]} tables */
function schemaCard(tables) {
  const note = tables.length > TABLES_LISTED && `The first ${TABLES_LISTED} of ${number(tables.length)}`;
  return card("Tables", { note },
    tables.length === 0 ? NO_TABLES : h("ul.schema", { tabindex: 0, "aria-label": "Tables and their columns" },
      tables.slice(0, TABLES_LISTED).map(({ table, columns }) => h("li", { key: table },
        h("strong.data", {}, table),
        h("p.muted", {}, someOf(columns.map(({ name }) => cut(name, 40)), COLUMNS_LISTED))))));
}

/** @param {Context} context @returns {Page<{ tables: Api.Table[] }>} */
export function sqlPage({ query }) {
  /** @type {Task<Awaited<ReturnType<typeof runQuery>>>} */
  const answer = new Task();
  const table = query.get("table");
  if (table) draft.sql = firstRows(table);

  function onsubmit() {
    answer.clear();
    answer.run((signal) => runQuery(request(), signal));
  }

  /** @param {Api.Table[]} tables */
  function editor(tables) {
    const parameters = parameterNames();
    const placeholder = tables.length > 0 ? firstRows(tables[0].table) : "SELECT 1";
    return h("form.editor", { onsubmit, onkeydown },
      h("textarea", {
        "aria-label": "SQL", rows: 6, required: true, spellcheck: "false", placeholder, ...bound("sql"),
      }),
      parameters.length > 0 && h("div.fields", { key: "parameters" },
        parameters.map((name) => field(name, input({ placeholder: 'c-1, 42, null or "42"', ...bound(name) })))),
      h("div.fields", {},
        field("Staleness", input({ placeholder: "0s, 5s, any", ...bound("staleness") })),
        field("Max lag", input({ placeholder: "offsets", pattern: "\\d+", title: "A number", ...bound("maxLag") })),
        field("After", input({ placeholder: "a mark", ...bound("after") })),
        field("Wait", input({ placeholder: "10s", ...DURATION, ...bound("wait") })),
        field("Timeout", input({ placeholder: "5m", ...DURATION, ...bound("timeout") }))),
      actions(
        h("button.button.primary", {}, "Run"),
        answer.isRunning && button("Cancel", () => answer.cancel()),
        h("span", { role: "status" }, muted(answer.isRunning ? "Running…" : "Ctrl+Enter runs it"))));
  }

  return {
    title: "SQL",
    load: (signal) => call("Tables/ListTables", {}, { signal }),
    close: () => answer.cancel(),
    view: ({ tables }) => [
      heading("SQL", { below: "Queries change nothing, and every answer says how fresh it is." }),
      h("div.pair.uneven", {}, card("Query", {}, editor(tables)), schemaCard(tables)),
      answer.error && failure(answer.error),
      answer.value && answerView(answer.value),
    ],
  };
}
