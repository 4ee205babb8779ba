// A table that shows a page of its rows at a time, however many it is given.

/** @import { Child } from "./dom.js" */
import { h } from "./dom.js";
import { number } from "./format.js";
import { actions, button, input, muted } from "./widgets.js";

export const PAGE_ROWS = 50;

/**
 * @template Row
 * @typedef {object} Column
 * @property {Child} title
 * @property {(row: Row) => Child} cell
 * @property {"number" | "wide" | "buttons"} [look]
 */

/**
 * Gives the function that draws the table. It remembers its page and filter between draws.
 * @template Row
 * @param {object} options
 * @param {string} options.label
 * @param {Column<Row>[]} options.columns
 * @param {(row: Row) => string | number} [options.keyOf] if rows come and go
 * @param {(row: Row) => string} [options.nameOf] what a filter looks in
 * @param {(row: Row) => Child} [options.detailOf] what is shown under a row
 * @param {number} [options.pageRows]
 * @param {boolean} [options.stacks] whether a narrow screen gets each row's cells one under another
 * @returns {(rows: Row[]) => Child}
 */
export function grid({ label, columns, keyOf, nameOf, detailOf, pageRows = PAGE_ROWS, stacks = false }) {
  let page = 0;
  let filter = "";

  /** @param {Row} row @param {number} index */
  function drawRow(row, index) {
    const key = keyOf?.(row) ?? index;
    const detail = detailOf?.(row);
    return [
      h("tr", { key }, columns.map(({ title, cell, look }) => {
        return h("td", { class: look, "data-title": typeof title === "string" && title }, cell(row));
      })),
      detail && h("tr.detail", { key: `under ${key}` }, h("td", { colspan: columns.length }, detail)),
    ];
  }

  /** @param {{ target: HTMLInputElement }} event */
  function oninput({ target }) {
    filter = target.value.toLowerCase();
    page = 0;
  }

  return (all) => {
    const rows = nameOf && filter ? all.filter((row) => nameOf(row).toLowerCase().includes(filter)) : all;
    const lastPage = Math.max(0, Math.ceil(rows.length / pageRows) - 1);
    page = Math.min(page, lastPage);
    const first = page * pageRows;
    const shown = rows.slice(first, first + pageRows);
    const range = `${number(first + 1)}–${number(first + shown.length)} of ${number(rows.length)}`;
    return [
      h("div.scroller", { tabindex: 0, role: "group", "aria-label": `${label}, which scrolls` },
        h("table", { "aria-label": label, class: stacks && "stacked" },
          h("thead", {}, h("tr", {}, columns.map(({ title, look }) => h("th", { scope: "col", class: look }, title)))),
          h("tbody", {}, shown.map(drawRow)))),
      (all.length > pageRows || filter !== "") && h("div.pager", {},
        nameOf && input({ type: "search", placeholder: "Filter", "aria-label": `Filter ${label}`, oninput }),
        muted(rows.length > 0 ? range : "None matches"),
        actions(
          button("Previous", () => (page -= 1), { off: page === 0, "aria-label": `Previous page of ${label}` }),
          button("Next", () => (page += 1), { off: page === lastPage, "aria-label": `Next page of ${label}` }))),
    ];
  };
}
