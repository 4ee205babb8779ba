import assert from "node:assert/strict";
import { button, card, consoleTest, hasFigure, heldOrder, shows } from "./support/harness.js";

const hasFocus = (target) => target.evaluate((element) => element === document.activeElement);

async function tabTo(page, target, key = "Tab") {
  await target.waitFor();
  for (let presses = 0; !(await hasFocus(target)); presses += 1) {
    assert.ok(presses < 30, `${key} does not reach ${target}`);
    await page.keyboard.press(key);
  }
  assert.equal(await target.evaluate((element) => getComputedStyle(element).outlineStyle), "solid");
}

async function activate(page, target, key) {
  await tabTo(page, target, key);
  await page.keyboard.press("Enter");
}

consoleTest("the keyboard alone frees a key, runs a query and switches the theme", async ({ server, page }) => {
  await heldOrder(server);
  await page.goto("");
  await activate(page, button(page, "Skip to the content"));
  await activate(page, card(page, "Needs attention").getByRole("link", { name: "billing" }));

  const dialog = page.getByRole("dialog");
  await activate(page, button(page, "Skip 0:0"));
  assert.ok(await hasFocus(button(dialog, "Cancel")), "the safe answer has the focus");
  await page.keyboard.press("Escape");
  await dialog.waitFor({ state: "hidden" });
  assert.ok(await hasFocus(button(page, "Skip 0:0")), "the focus comes back");
  await page.keyboard.press("Enter");
  await activate(page, button(dialog, "Skip"));
  await hasFigure(page, "Lag", "0");
  assert.ok(await hasFocus(card(page, "Held and delayed keys")), "the focus stays near a row that has gone");

  await tabTo(page, card(page, "Lag").getByRole("img"));
  for (let presses = 0; presses < 10; presses += 1) await page.keyboard.press("ArrowLeft");
  assert.equal(await card(page, "Lag").getByRole("listitem").textContent(), "billing 5");

  await activate(page, page.getByRole("link", { name: "SQL" }), "Shift+Tab");
  await tabTo(page, page.getByLabel("SQL", { exact: true }));
  await page.keyboard.type("SELECT 6 * 7 AS answer");
  await page.keyboard.press("Control+Enter");
  await shows(card(page, "Answer").getByRole("cell"), "42");

  const ground = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await ground();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await ground(), light, "it follows the system");
  await tabTo(page, page.getByLabel("Theme"), "Shift+Tab");
  await page.keyboard.press("ArrowDown");
  await page.reload();
  await page.getByLabel("Theme").waitFor();
  assert.equal(await ground(), light, "the choice beats the system, and lasts");
});
