import assert from "node:assert/strict";
import { rm } from "node:fs/promises";
import { button, card, cells, consoleTest, hasFigure, run, shows } from "./support/harness.js";
import { until } from "./support/server.js";

const COUNT = "SELECT count(*) FROM counts";
const INCOMPLETE = "This answer is incomplete";
const NO_REJECTS = "There are no rejects to deal with.";

const produce = (server, ...values) => server.produce("counts", values.map((n) => ({ value: { n } })));
const create = (server, ...flags) => server.command("table", "create", "counts", "--columns", "n BIGINT", ...flags);
const seal = (server) => server.command("table", "seal", "counts");
const status = (server) => server.call("Tables/GetTable", { table: "counts" });

async function tableWithReject(server) {
  await produce(server, 1, "many", 3);
  await create(server);
  await seal(server);
}

/** Its first two offsets have lost their file, and the stream no longer has them. The third is sound. */
async function damagedTable(server) {
  await produce(server, 1, 2);
  await create(server);
  await seal(server);
  await server.command("stream", "truncate", "counts");
  const { segments } = await server.call("Tables/ListSegments", { table: "counts" });
  await rm(segments[0].file);
  await produce(server, 3);
  await assert.rejects(server.call("Tables/Query", { sql: "SELECT * FROM counts" }), /DAMAGED/);
  await until("the damage is reported", async () => (await status(server)).partitions[0].damaged === 2);
}

/** Presses a button, and then one of the question that it asks. */
async function answer(page, label, reply) {
  await button(page, label).click();
  await button(page.getByRole("dialog"), reply).click();
}

/** Gives what the list of tables has under Rejects, Lost, Skipped and Damaged. */
async function listedGaps(page) {
  await page.goto("#/tables");
  await shows(card(page, "All tables"), "counts");
  return (await cells(card(page, "All tables")))[0].slice(5, 9);
}

consoleTest("an answer is incomplete until its table's rejects are dismissed", async ({ server, page }) => {
  await tableWithReject(server);
  assert.deepEqual(await listedGaps(page), ["1", "0", "0", "0"]);
  await page.goto("#/sql");
  assert.deepEqual(await run(page, COUNT), [["2"]]);
  await shows(page, INCOMPLETE);
  await hasFigure(card(page, "Freshness"), "Records rejected", "1");
  assert.doesNotMatch(await page.getByRole("main").textContent(), /has all|\bcomplete/);
  await page.getByText("It lacks 1 record that did not fit.").getByRole("link", { name: "counts" }).click();

  await shows(card(page, "Rejects"), "many");
  await answer(page, "Dismiss rejects", "Cancel");
  assert.equal((await status(server)).rejects, 1);
  await answer(page, "Dismiss rejects", "Dismiss rejects");
  await shows(page, "Dismissed 1 reject.");
  await shows(card(page, "Rejects"), NO_REJECTS);

  await page.goto("#/sql");
  assert.deepEqual(await run(page, COUNT), [["2"]]);
  await shows(card(page, "Freshness"), "has all that was written");
  assert.equal(await page.getByText("incomplete").count(), 0);
});

consoleTest("rejects that were dismissed elsewhere leave the list", async ({ server, page }) => {
  await tableWithReject(server);
  await page.goto("#/tables/counts");
  await shows(card(page, "Rejects"), "many");
  await server.command("table", "rejects", "counts", "--dismiss");
  await shows(card(page, "Rejects"), NO_REJECTS);
  await produce(server, "few");
  await shows(card(page, "Rejects"), "few");
  assert.equal((await cells(card(page, "Rejects"))).length, 1);
});

consoleTest("a table that stops at a reject shows it, and goes on once it is dismissed", async ({ server, page }) => {
  await produce(server, 1, "many", 3, "few");
  await create(server, "--on-reject", "stop", "--null", "NA,<i>");
  await page.goto("#/tables/counts");
  await hasFigure(card(page, "Settings"), "On reject", "stop");
  await hasFigure(card(page, "Settings"), "On loss", "stop");
  await hasFigure(card(page, "Settings"), "Null in CSV", '"NA", "<i>"');
  await shows(card(page, "Rejects"), "many");
  await answer(page, "Dismiss rejects", "Dismiss rejects");
  await hasFigure(page, "Rows", "2");
  await shows(card(page, "Rejects"), "few");
  assert.equal((await cells(card(page, "Rejects"))).length, 1);
});

consoleTest("offsets that a seek skipped show on every page, and in answers", async ({ server, page }) => {
  await produce(server, 1);
  await create(server);
  await seal(server);
  await server.command("table", "pause", "counts");
  await produce(server, 2, 3);
  await server.command("table", "seek", "counts", "--to", "end");
  await server.command("table", "resume", "counts");

  await page.goto("#/sql");
  assert.deepEqual(await run(page, COUNT), [["1"]]);
  await page.getByText("It lacks 2 offsets lost or skipped.").getByRole("link", { name: "counts" }).click();
  await hasFigure(page, "Skipped", "2");
  assert.deepEqual(await listedGaps(page), ["0", "0", "2", "0"]);
  await page.goto("#/");
  await shows(card(page, "Needs attention"), "A seek skipped 2 offsets.");
});

consoleTest("a table whose fields match no column needs attention", async ({ server, page }) => {
  await server.produce("counts", [{ value: { N: 1 } }]);
  await create(server);
  await page.goto("");
  const attention = card(page, "Needs attention");
  await shows(attention, "Unmatched");
  await shows(attention, "no field of 1 record is a column");
  await attention.getByRole("link", { name: "counts" }).click();
  await shows(card(page, "Rejects"), "rows are all null");
  await shows(card(page, "Columns"), "N in 1");
  assert.equal(await page.locator(".all-clear").count(), 0);
});

consoleTest("damaged segments are given up only after a question, and are then lost", async ({ server, page }) => {
  await damagedTable(server);
  assert.deepEqual(await listedGaps(page), ["0", "0", "0", "2"]);
  await page.goto("#/");
  await shows(card(page, "Needs attention"), "The files of 2 offsets are damaged.");
  await page.goto("#/tables/counts");
  await hasFigure(page, "Damaged", "2");
  assert.deepEqual((await cells(card(page, "Segments")))[0].slice(0, 4), ["0", "Damaged", "0", "2"]);

  await button(page, "Give up damaged segments").click();
  await shows(page.getByRole("dialog"), "loses the rows of its damaged segments for good");
  await shows(page.getByRole("dialog"), "offsets 0 to 1 of partition 0");
  await button(page, "Cancel").click();
  assert.equal((await status(server)).partitions[0].damaged, 2);

  await answer(page, "Give up damaged segments", "Give up their rows");
  await shows(page, "counts has lost 2 offsets in all.");
  await hasFigure(page, "Lost", "2");
  await button(page, "Give up damaged segments").waitFor({ state: "detached" });
  assert.deepEqual(await listedGaps(page), ["0", "2", "0", "0"]);
  await page.goto("#/");
  await shows(card(page, "Needs attention"), "It lost 2 offsets");
  await page.goto("#/sql");
  assert.deepEqual(await run(page, "SELECT n FROM counts"), [["3"]]);
  await shows(page, "It lacks 2 offsets lost or skipped.");
});

const tokens = { admin: "secret-of-the-admin", read: "secret-of-the-reader" };

consoleTest("a token that only reads can neither dismiss rejects nor give up segments", async ({ server, page }) => {
  await damagedTable(server);
  await produce(server, "many");
  await page.goto("#/tables/counts");
  await page.getByLabel("Token").fill(tokens.read);
  await page.keyboard.press("Enter");
  const replies = { "Dismiss rejects": "Dismiss rejects", "Give up damaged segments": "Give up their rows" };
  for (const [label, reply] of Object.entries(replies)) {
    await answer(page, label, reply);
    await shows(page.getByRole("alert"), "You lack the right to do this");
  }
  const [{ rejected, damaged }] = (await status(server)).partitions;
  assert.deepEqual({ rejected, damaged }, { rejected: 1, damaged: 2 });
}, { tokens });
