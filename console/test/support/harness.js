// Gives each test a server and a page of its own, and fails it if the page did what it must never do.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { launch, newPage } from "./browser.js";
import { Registry } from "./registry.js";
import { Server } from "./server.js";

let browser;
before(async () => (browser = await launch()));
after(() => browser?.close());

/**
 * `front` may put something before the server, and gives the console's address there.
 * With `schemas`, the server has a registry that holds them by their ids.
 */
export function consoleTest(name, body, { tokens, schemas, front, ...pageOptions } = {}) {
  test(name, { timeout: 120_000 }, async (t) => {
    const registry = schemas && (await Registry.start(schemas));
    t.after(() => registry?.close());
    const server = await Server.start({ tokens, registry });
    t.after(() => server.close());
    const { page, faults } = await newPage(browser, (await front?.(server, t)) ?? `${server.url}/`, pageOptions);
    try {
      await body({ server, page, registry });
    } finally {
      await page.context().close();
      assert.deepEqual(faults, []);
    }
  });
}

export const card = (page, name) => page.getByRole("region", { name, exact: true });
export const button = (within, name) => within.getByRole("button", { name, exact: true });

/** Waits until `text` is visible in it. */
export const shows = (within, text) => within.getByText(text).first().waitFor();

/** Waits until the figure or fact of this name has exactly this value. */
export function hasFigure(within, name, value) {
  return within.locator(`dt:text-is("${name}") + dd`).getByText(value, { exact: true }).waitFor();
}

/** The text of each cell of each row. */
export function cells(table) {
  return table.locator("tbody > tr:not(.detail)").evaluateAll((rows) => {
    return rows.map((row) => [...row.cells].map((cell) => cell.textContent));
  });
}

/** Runs a query on the SQL page, or else the one that is there, and gives the cells of its answer. */
export async function run(page, sql) {
  if (sql) await page.getByLabel("SQL", { exact: true }).fill(sql);
  await button(page, "Run").click();
  await card(page, "Answer").or(page.getByRole("alert")).waitFor();
  return cells(card(page, "Answer"));
}

/** Ten orders: c-1's first is held with four behind it, and the rest are fine. */
export async function heldOrder(server) {
  await server.produce("orders", [
    { key: "c-1", value: { item: "kettle", total: "twelve" }, headers: [["hold", "total is not a number"]] },
    ...Array.from({ length: 9 }, (_, index) => ({ key: index < 4 ? "c-1" : "c-2", value: { total: index } })),
  ]);
  await server.work("orders", "billing", { held: 1, lag: 5 });
}
