import assert from "node:assert/strict";
import { button, card, cells, consoleTest, hasFigure, run, shows } from "./support/harness.js";

async function ordersTable(server) {
  await server.produce("orders", [
    { key: "c-1", value: '{"id": 9007199254740993, "item": "kettle", "total": 12.50}' },
    { key: "c-2", value: '{"id": -9223372036854775808, "item": "", "coupon": "SPRING"}' },
    { key: "c-3", value: '{"id": 3, "total": "twelve"}' },
  ]);
  const columns = "id BIGINT, item TEXT, total DECIMAL(12,2)";
  await server.command("table", "create", "orders", "--stream", "orders", "--columns", columns);
  await server.command("table", "seal", "orders");
}

consoleTest("a table shows its columns, rejects, segments and replicas", async ({ server, page }) => {
  await ordersTable(server);
  await server.command("table", "alias", "current", "orders");
  await page.goto("");
  await shows(card(page, "Needs attention"), "1 record did not fit its columns.");
  await page.getByRole("link", { name: "Tables" }).click();
  await shows(card(page, "Aliases"), "current");
  await card(page, "All tables").getByRole("link", { name: "orders" }).first().click();

  await hasFigure(page, "Rows", "2");
  const columns = await cells(card(page, "Columns"));
  assert.deepEqual(columns, [["id", "BIGINT"], ["item", "TEXT"], ["total", "DECIMAL(12,2)"]]);
  await shows(card(page, "Columns"), "coupon in 1");
  await shows(card(page, "Rejects"), '"total": "twelve"');
  assert.match((await cells(card(page, "Rejects")))[0][5], /total/);
  assert.deepEqual((await cells(card(page, "Segments")))[0].slice(0, 6), ["0", "Online", "0", "3", "2", "1"]);
  await shows(card(page, "Replicas"), "Serving");

  await button(page, "Pause").click();
  await button(page, "Resume").waitFor();
  assert.equal((await server.call("Tables/GetTable", { table: "orders" })).paused, true);
  await page.getByRole("link", { name: "Query" }).click();
  assert.equal((await run(page)).length, 2);
});

consoleTest("SQL keeps every digit, takes parameters, and bounds its answer", async ({ server, page }) => {
  await ordersTable(server);
  await page.goto("#/sql");
  assert.deepEqual(await run(page, 'SELECT id, item AS "2", total AS "1", [id] FROM orders ORDER BY _offset'), [
    ["9007199254740993", "kettle", "12.50", "[9007199254740993]"],
    ["-9223372036854775808", "empty", "null", "[-9223372036854775808]"],
  ]);

  await page.getByLabel("SQL", { exact: true }).fill("SELECT _key, '$3' FROM orders WHERE id = $1 AND item = $2");
  await page.getByLabel("$1").fill("9007199254740993");
  await page.getByLabel("$2").fill("kettle");
  assert.deepEqual(await run(page), [["c-1", "$3"]]);

  assert.equal((await run(page, "SELECT * FROM generate_series(1, 1000000000)")).length, 50);
  await shows(card(page, "Answer"), "The first 1,000 rows; there are more");

  assert.deepEqual(await run(page, "SELECT nothing FROM orders"), []);
  await shows(page.getByRole("alert"), "nothing");
});

consoleTest("SQL shows doubles that are not finite by their names", async ({ page }) => {
  await page.goto("#/sql");
  const rows = await run(page, "SELECT 'inf'::DOUBLE AS a, '-inf'::DOUBLE AS b, 'NaN'::DOUBLE AS c");
  assert.deepEqual(rows, [["Infinity", "-Infinity", "NaN"]]);
});

consoleTest("SQL says how fresh an answer is, and why a bound was not met", async ({ server, page }) => {
  await ordersTable(server);
  await server.call("Tables/DismissRejects", { table: "orders" });
  const freshness = card(page, "Freshness");
  await page.goto("#/sql");
  assert.deepEqual(await run(page, "SELECT count(*) FROM orders"), [["2"]]);
  await shows(freshness, /has all that was written before \d{4}-/);
  await hasFigure(freshness, "Offsets not read", "0");

  await server.command("table", "pause", "orders");
  const { mark } = await server.produce("orders", [{ value: { id: 4 } }]);
  await page.getByLabel("Wait").fill("100ms");
  assert.deepEqual(await run(page), []);
  await shows(page.getByRole("alert"), "The table is not fresh enough");

  await page.getByLabel("Staleness").fill("any");
  assert.deepEqual(await run(page), [["2"]]);
  await hasFigure(freshness, "Offsets not read", "1");

  await page.getByLabel("After").fill(mark);
  await page.getByLabel("Wait").fill("1m");
  await button(page, "Run").click();
  await button(page, "Cancel").waitFor();
  await server.command("table", "resume", "orders");
  await card(page, "Answer").waitFor();
  assert.deepEqual(await cells(card(page, "Answer")), [["3"]]);
});
