import assert from "node:assert/strict";
import { button, card, cells, consoleTest, hasFigure, heldOrder, shows } from "./support/harness.js";

consoleTest("a held key is found from the overview, read, retried, and the lag falls", async ({ server, page }) => {
  await heldOrder(server);
  await page.goto("");
  const attention = card(page, "Needs attention");
  await shows(attention, "1 key held");
  await shows(attention, "c-1 total is not a number");
  await shows(card(page, "Lag"), "billing 5");

  await attention.getByRole("link", { name: "billing" }).click();
  const keys = card(page, "Held and delayed keys");
  await shows(keys, '"total": "twelve"');
  const [[state, key, error, place, behind]] = await cells(keys);
  assert.deepEqual([state, key, place, behind], ["Held", "c-1", "0:0", "4"]);
  assert.match(error, /^total is not a number/);
  await hasFigure(page, "Lag", "5");
  await hasFigure(page, "Readers", "1");

  await server.fix();
  await button(keys, "Retry 0:0").click();
  await shows(page, "1 record will run again now.");
  await hasFigure(page, "Lag", "0");
  await shows(card(page, "Lag"), "billing 0");
  await page.getByRole("link", { name: "Overview" }).click();
  await shows(attention, "Nothing is stuck.");
});

consoleTest("skip and redrive ask first, and the dead letter can be read", async ({ server, page }) => {
  await heldOrder(server);
  const progress = async () => (await server.group("orders", "billing")).progress;
  const dialog = page.getByRole("dialog");
  await page.goto("#/groups/orders/billing");

  await button(page, "Skip 0:0").click();
  await shows(dialog, "with the key c-1, becomes a dead letter in orders.billing.dead");
  await button(dialog, "Cancel").click();
  await dialog.waitFor({ state: "hidden" });
  assert.equal((await progress()).held, 1);

  await button(page, "Skip 0:0").click();
  await button(dialog, "Skip").click();
  await shows(page, "Skipped 1 record.");
  await page.getByRole("link", { name: "Read dead letters" }).click();
  await shows(card(page, "Records"), "total is not a number");
  await button(page, "Record 0:0").click();
  await shows(page, "weirgate-origin: orders:0:0");

  await server.fix();
  await page.goBack();
  await button(page, "Redrive").click();
  await shows(dialog, "gets back 1 dead letter");
  assert.equal((await progress()).dead, 1);
  await button(dialog, "Redrive").click();
  await shows(page, "Redrove 1 dead letter.");
  await hasFigure(page, "Not redriven", "0");
  assert.equal((await progress()).dead, 0);
});

consoleTest("a skip takes only its own record, and Skip all takes the rest", async ({ server, page }) => {
  await server.call("Streams/CreateStream", { stream: "orders", partitions: 2 });
  await server.produce("orders", [{ key: "a", headers: [["hold", "first"]] }], 0);
  await server.produce("orders", [{ key: "a", headers: [["hold", "second"]] }, { headers: [["retry", "third"]] }], 1);
  await server.work("orders", "billing", { held: 2, delayed: 1 }, ["--backoff", "1m"]);
  await page.goto("#/groups/orders/billing");
  await button(page, "Skip 1:0").click();
  await button(page.getByRole("dialog"), "Skip").click();
  await hasFigure(page, "Held", "1");
  const rows = await cells(card(page, "Held and delayed keys"));
  assert.deepEqual(rows.map((row) => [row[0], row[1], row[3]]), [["Held", "a", "0:0"], ["Delayed", "null", "1:1"]]);

  await button(page, "Skip all").click();
  await shows(page.getByRole("dialog"), "now 2 records");
  await button(page.getByRole("dialog"), "Skip all").click();
  await hasFigure(page, "Not redriven", "3");
});

consoleTest("a paused group takes nothing until it is resumed", async ({ server, page }) => {
  await server.produce("orders", [{ value: "first" }]);
  await server.work("orders", "billing", { lag: 0 });
  await page.goto("#/groups/orders/billing");
  await button(page, "Pause").click();
  await shows(page, "No records are given to readers until it is resumed.");
  await server.produce("orders", [{ value: "second" }]);
  await hasFigure(page, "Lag", "1");
  await button(page, "Resume").click();
  await button(page, "Pause").waitFor();
  await hasFigure(page, "Lag", "0");
  assert.equal((await server.group("orders", "billing")).paused, false);
});
