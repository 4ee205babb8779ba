import assert from "node:assert/strict";
import { readFile, readdir } from "node:fs/promises";
import { test } from "node:test";
import { button, card, consoleTest, shows } from "./support/harness.js";

const MARKUP = "<img src=x onerror=alert(1)><i>";
const HOSTILE = `\x1b[31m\u202e${MARKUP}`;
const SPELLED = `\\u{1b}[31m\\u{202e}${MARKUP}`;

async function isInert(page, within, text = SPELLED) {
  await shows(within, text);
  assert.equal(await page.locator("img[onerror], i").count(), 0);
  assert.doesNotMatch((await page.content()) + (await page.title()), /[\x1b\u202e]/);
}

consoleTest("markup, escapes and direction overrides stay visible text on every page", async ({ server, page }) => {
  const failing = (verdict) => [[verdict, `error ${HOSTILE}`], [`name ${HOSTILE}`, `header ${HOSTILE}`]];
  await server.produce("orders", [
    { key: HOSTILE, value: `value ${HOSTILE}`, headers: failing("hold") },
    { key: "dead", value: { [MARKUP]: HOSTILE, [`field ${HOSTILE}`]: 1 }, headers: failing("reject") },
  ]);
  await server.work("orders", "billing", { held: 1, dead: 1 });
  await server.call("Cursors/SetCursor", { stream: "orders", id: `\u202e${MARKUP}`, offset: 0 });
  await server.command("table", "create", "orders", "--stream", "orders", "--columns", `"${MARKUP}" TEXT`);
  await server.command("table", "seal", "orders");

  await page.goto("");
  await isInert(page, card(page, "Needs attention"), `error ${SPELLED}`);
  for (const name of ["Needs attention", "Lag", "Consumers"]) {
    await isInert(page, card(page, name), `\\u{202e}${MARKUP}`);
  }

  await page.goto("#/groups/orders/billing");
  for (const part of ["error", "value", "name", "header"]) await isInert(page, page, `${part} ${SPELLED}`);
  await button(page, "Skip 0:0").click();
  // A key with a control character cannot be typed, so the server gives it in base64.
  await isInert(page, page.getByRole("dialog"), `base64:${Buffer.from(HOSTILE).toString("base64")}`);

  await page.goto("#/streams/orders.billing.dead");
  await isInert(page, card(page, "Records"), `error ${SPELLED}`);
  assert.equal(await page.getByRole("dialog").count(), 0, "a question goes with its page");
  await page.goto("#/streams/orders");
  await isInert(page, card(page, "Records"), `value ${SPELLED}`);

  await page.goto("#/tables/orders");
  await isInert(page, card(page, "Columns").getByRole("cell"), MARKUP);
  await isInert(page, card(page, "Columns"), `field ${SPELLED}`);
  await isInert(page, card(page, "Rejects"), `value ${SPELLED}`);

  await page.goto("#/sql?table=orders");
  await button(page, "Run").click();
  await isInert(page, card(page, "Tables"), MARKUP);
  await isInert(page, card(page, "Answer").getByRole("columnheader"), MARKUP);
  await isInert(page, card(page, "Answer").getByRole("cell"));

  for (const path of ["groups/orders", "streams", "tables"]) {
    await page.goto(`#/${path}/${encodeURIComponent(HOSTILE)}`);
    await page.getByRole("alert").waitFor();
    await isInert(page, page.getByRole("heading", { level: 1 }));
  }
});

test("no script turns text into markup", async () => {
  const folder = new URL("../static/", import.meta.url);
  for (const name of await readdir(folder)) {
    const source = await readFile(new URL(name, folder), "utf8");
    assert.doesNotMatch(source, /(inner|outer|insertAdjacent|set)HTML|document\.write|DOMParser/, name);
  }
});
