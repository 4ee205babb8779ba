import assert from "node:assert/strict";
import { button, card, cells, consoleTest, shows } from "./support/harness.js";

/** Does something that reads a page, and gives that page's rows. */
async function pageAfter(page, act) {
  await Promise.all([page.waitForRequest("**/Subscribe"), act()]);
  await shows(card(page, "Records").getByRole("status"), /^\d+ records?$/);
  return cells(card(page, "Records"));
}

const press = (page, name) => pageAfter(page, () => button(card(page, "Records"), name).click());
const values = (rows) => rows.map((row) => row[4]);
const numbered = (first, length) => Array.from({ length }, (_, index) => `n${first + index}`);

consoleTest("paging gives every record once, and position, partition and key narrow it", async ({ server, page }) => {
  await server.call("Streams/CreateStream", { stream: "orders", partitions: 2 });
  const records = numbered(0, 130).map((value, index) => ({ key: `k${index % 60}`, value }));
  await server.produce("orders", records.slice(0, 70), 0);
  await server.produce("orders", records.slice(70), 1);
  const latest = await pageAfter(page, () => page.goto("#/streams/orders"));
  assert.deepEqual(values(latest), [...numbered(45, 25), ...numbered(105, 25)]);

  await page.getByLabel("Position").fill("start");
  const pages = [await press(page, "Read"), await press(page, "Next"), await press(page, "Next")];
  assert.deepEqual(values(pages.flat()), numbered(0, 130));
  assert.ok(await button(card(page, "Records"), "Next").isDisabled());
  assert.deepEqual(await press(page, "Previous"), pages[1]);

  await page.getByLabel("Key").fill("k5");
  assert.deepEqual(values(await press(page, "Read")), ["n5", "n65", "n125"]);
  assert.deepEqual(values(await pageAfter(page, () => page.reload())), ["n5", "n65", "n125"]);

  await page.getByLabel("Key").fill("");
  await page.getByLabel("Partition", { exact: true }).fill("1");
  await page.getByLabel("Position").fill("58");
  assert.deepEqual(values(await press(page, "Read")), ["n128", "n129"]);
  assert.deepEqual(values(await press(page, "Previous")), numbered(78, 50));

  await page.getByLabel("Position").fill("yesterday");
  await button(page, "Read").click();
  await shows(page.getByRole("alert"), "is not a position");
  assert.deepEqual((await server.call("Cursors/ListCursors", { stream: "orders" })).cursors, []);
});

consoleTest("null, empty, binary and 64-bit numbers are kept apart and exact", async ({ server, page }) => {
  await server.produce("odd", [
    { key: null, value: null },
    { key: "", value: "" },
    { key: "null", value: "empty" },
    { key: Buffer.from([0xff, 0xfe]), value: Buffer.from([0, 1, 0xc3]) },
    { key: "é", value: '{"id":9007199254740993,"total":1.50,"tags":[]}', timestamp: "9223372036854775807" },
  ]);
  const rows = await pageAfter(page, () => page.goto("#/streams/odd"));
  assert.deepEqual(rows[3].slice(3, 6), ["binary ff fe", "binary 00 01 c3", "3 B"]);
  assert.equal(rows[4][2], "9223372036854775807");
  const markers = (row) => card(page, "Records").locator("tbody tr").nth(row).locator(".marker").allTextContents();
  assert.deepEqual(await Promise.all([0, 1, 2].map(markers)), [["null", "null"], ["empty", "empty"], []]);
  await button(page, "Record 0:4").click();
  const value = await page.getByRole("group", { name: "Value" }).textContent();
  assert.equal(value, '{\n  "id": 9007199254740993,\n  "total": 1.50,\n  "tags": []\n}');

  for (const [typed, offset] of [["base64://4=", "3"], ["base64:", "1"], ["é", "4"]]) {
    await page.getByLabel("Key").fill(typed);
    assert.deepEqual((await press(page, "Read")).map((row) => row[1]), [offset]);
  }
});

consoleTest("huge records and 10,000 partitions make a small page", async ({ server, page }) => {
  const elements = () => page.locator("*").count();
  const headers = Array.from({ length: 2000 }, (_, index) => [`h${index}`, "v"]);
  for (let index = 0; index < 6; index += 1) await server.produce("large", [{ value: "x".repeat(4_150_000), headers }]);
  const rows = await pageAfter(page, () => page.goto("#/streams/large"));
  assert.equal(rows.length, 5, "a page ends once it has 16 MiB");
  await button(page, "Record 0:0").click();
  await shows(page, "the first 16 KiB of 4 MiB");
  await shows(page, "1,950 headers left out");
  assert.ok((await page.locator("main").textContent()).length < 20_000);

  await server.call("Streams/CreateStream", { stream: "wide", partitions: 10_000 });
  await server.produce("wide", [{ value: "the only one" }], 9999);
  await server.call("Groups/CreateGroup", { stream: "wide", group: "billing" });
  await page.goto("#/streams/wide");
  await shows(card(page, "Records"), "the only one");
  assert.ok((await elements()) < 2000);
  await page.goto("#/groups/wide/billing");
  await button(page, "Redrive").waitFor();
  await button(page, "Next page of Partitions").click();
  await shows(card(page, "Partitions"), "51–100 of 10,000");
  assert.ok((await elements()) < 2000);
});
