import assert from "node:assert/strict";
import { button, card, cells, consoleTest, hasFigure, run, shows } from "./support/harness.js";
import { avro } from "./support/registry.js";
import { until } from "./support/server.js";

const KEY = { type: "record", name: "Key", fields: [{ name: "id", type: "long" }] };
const ORDER = { type: "record", name: "Order", fields: [{ name: "item", type: "string" }] };
const WITH_REGISTRY = { schemas: { 1: KEY, 2: ORDER } };
const UNKNOWN_SCHEMA = 9;
const MARKUP = "<img src=x onerror=alert(1)>";

const order = (id, item, headers) => ({ key: avro(1, id), value: avro(2, item), headers });
const keysAndValues = async (records) => (await cells(records)).map((row) => row.slice(3, 5));

consoleTest("records are decoded, found by a typed key, and shown as bytes on request", async ({ server, page }) => {
  await server.produce("orders", [
    order(7, "tea"),
    order(8, MARKUP),
    { key: "unknown", value: avro(UNKNOWN_SCHEMA, 1) },
    { key: "plain", value: Buffer.from([0xff, 0xfe]) },
  ]);
  const records = card(page, "Records");
  await page.goto("#/streams/orders");
  await shows(records, "4 records");
  assert.deepEqual(await keysAndValues(records), [
    ['{"id":7}', '{"item":"tea"}'],
    ['{"id":8}', `{"item":"${MARKUP}"}`],
    ["unknown", "binary 00 00 00 00 09 02"],
    ["plain", "binary ff fe"],
  ]);
  await button(page, "Record 0:2").click();
  await shows(records, /Not decoded: .*\b9\b/);
  await button(page, "Record 0:3").click();
  await shows(records, "Binary · 2 B");
  assert.equal(await records.getByText("Not decoded").count(), 0, "plain binary is no error");

  const searches = [["7", "0:0"], ['{"id":8}', "0:1"], [`base64:${avro(1, 7).toString("base64")}`, "0:0"]];
  for (const [typed, place] of searches) {
    await page.getByLabel("Key").fill(typed);
    await button(records, "Read").click();
    await shows(records, /^1 record$/);
    await button(records, `Record ${place}`).waitFor();
  }

  await button(records, "Show bytes").click();
  await shows(records, "00 00 00 00 02 06 74 65 61");
  await page.reload();
  await shows(records, /^1 record$/);
  assert.deepEqual(await keysAndValues(records), [["binary 00 00 00 00 01 0e", "binary 00 00 00 00 02 06 74 65 61"]]);
  await button(records, "Show decoded").click();
  await shows(records, '{"item":"tea"}');
}, WITH_REGISTRY);

consoleTest("while the registry is down, the page says so and shows the bytes", async ({ server, page, registry }) => {
  registry.isDown = true;
  await server.produce("orders", [order(7, "tea")]);
  const records = card(page, "Records");
  await page.goto("#/streams/orders");
  await shows(records, "Records cannot be decoded now");
  await shows(records.locator(".callout"), "registry");
  await shows(records, "00 00 00 00 02 06 74 65 61");

  await page.getByLabel("Key").fill("7");
  await button(records, "Read").click();
  await shows(records.getByRole("alert"), "Try it with no key.");

  registry.isDown = false;
  await until("the records are decoded", async () => {
    await Promise.all([page.waitForResponse("**/Subscribe"), button(records, "Read").click()]);
    return records.getByText('{"item":"tea"}').isVisible();
  });
  assert.equal(await records.locator(".callout").count(), 0);
}, WITH_REGISTRY);

consoleTest("a held key is shown decoded, and is retried, skipped and redriven as it is", async ({ server, page }) => {
  await server.produce("orders", [order(7, "tea", [["hold", "out of stock"]])]);
  await server.work("orders", "billing", { held: 1 });
  await page.goto("");
  await shows(card(page, "Needs attention"), '{"id":7} out of stock');

  const keys = card(page, "Held and delayed keys");
  const dialog = page.getByRole("dialog");
  const status = () => server.group("orders", "billing");
  await page.goto("#/groups/orders/billing");
  await shows(keys, '"item": "tea"');
  assert.equal((await cells(keys))[0][1], '{"id":7}');
  await button(keys, "Retry 0:0").click();
  await shows(page, "1 record will run again now.");
  await until("the key is held again", async () => (await status()).progress.held === 1);

  await button(keys, "Skip 0:0").click();
  await shows(dialog, 'with the key {"id":7},');
  await button(dialog, "Skip").click();
  await shows(page, "Skipped 1 record.");
  await page.goto("#/streams/orders.billing.dead?show=bytes");
  await shows(card(page, "Records"), "00 00 00 00 02 06 74 65 61");

  await server.fix();
  await page.goto("#/groups/orders/billing");
  await button(page, "Redrive").click();
  await button(dialog, "Redrive").click();
  await shows(page, "Redrove 1 dead letter.");
  await until("the record is done", async () => (await status()).progress.redriven === 0);
}, WITH_REGISTRY);

consoleTest("a table's rejects become rows once their schema is registered", async ({ server, page, registry }) => {
  await server.produce("orders", [order(7, "tea")]);
  await server.command("table", "create", "orders");
  await server.produce("orders", [{ value: avro(UNKNOWN_SCHEMA, "kettle") }]);
  await page.goto("#/tables/orders");
  await hasFigure(page, "Rejects", "1");
  await hasFigure(page, "Envelope", "none");
  await hasFigure(page, "Evolves", "yes");
  await button(page, "Retry rejects").click();
  await shows(page, "orders still has 1 reject.");

  registry.schemas[UNKNOWN_SCHEMA] = ORDER;
  // The server remembers for a short time that the registry had no such schema.
  await until("the reject is a row", async () => {
    await Promise.all([page.waitForResponse("**/UpdateTable"), button(page, "Retry rejects").click()]);
    return (await server.call("Tables/GetTable", { table: "orders" })).rejects === 0;
  });
  await shows(page, "Retried the rejects. None is left.");
  await hasFigure(page, "Rows", "2");
  await shows(card(page, "Rejects"), "There are no rejects to deal with.");
}, WITH_REGISTRY);

consoleTest("a table shows its envelope and its schema file", async ({ server, page }) => {
  await server.call("Streams/CreateStream", { stream: "orders" });
  const file = { name: "order.avsc", text: JSON.stringify(ORDER) };
  const decoding = { envelope: "ENVELOPE_CONNECT", schema_files: [file] };
  await server.call("Tables/CreateTable", { table: "orders", stream: "orders", columns: "item TEXT", decoding });
  await page.goto("#/tables/orders");
  await hasFigure(page, "Envelope", "Kafka Connect");
  await hasFigure(page, "Schema file", "order.avsc");
  await hasFigure(page, "Evolves", "no");
});

consoleTest("SQL shows UUID, BYTES, TIME, MAP and NULL", async ({ server, page }) => {
  const id = "123e4567-e89b-12d3-a456-426614174000";
  await server.produce("parts", [{ value: { id, photo: "//4=", made: "09:30:00", stock: { "a:b": 1, c: null } } }]);
  const columns = "id UUID, photo BYTES, made TIME, stock MAP(TEXT, BIGINT)";
  await server.command("table", "create", "parts", "--columns", columns);
  await page.goto("#/sql");
  const rows = await run(page, "SELECT id, photo, made, stock, NULL AS nothing FROM parts");
  const titles = await card(page, "Answer").getByRole("columnheader").allTextContents();
  assert.deepEqual(titles, ["id UUID", "photo BYTES", "made TIME", "stock MAP(TEXT, BIGINT)", "nothing NULL"]);
  assert.deepEqual(rows, [[id, "fffe", "09:30:00", '{"a:b":1,"c":null}', "null"]]);
});
