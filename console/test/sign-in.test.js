import assert from "node:assert/strict";
import { button, consoleTest, hasFigure, shows } from "./support/harness.js";

const tokens = { admin: "secret-of-the-admin", read: "secret-of-the-reader", write: "secret-of-the-writer" };

async function signIn(page, secret) {
  await page.getByLabel("Token").fill(secret);
  await page.keyboard.press("Enter");
}

consoleTest("a token signs in, lasts for the tab, and gets only its rights", async ({ server, page }) => {
  await server.produce("orders", [{ value: "first" }]);
  await server.call("Groups/CreateGroup", { stream: "orders", group: "billing" });
  const isPaused = async () => (await server.group("orders", "billing")).paused;
  const addresses = [];
  page.on("request", (request) => addresses.push(request.url()));

  await page.goto("#/groups/orders/billing");
  await signIn(page, "not-a-secret-of-anyone");
  await shows(page.getByRole("alert"), "The server does not know that token.");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);

  await signIn(page, tokens.read);
  await hasFigure(page, "Lag", "1");
  await page.reload();
  await button(page, "Pause").click();
  await shows(page.getByRole("alert"), "You lack the right to do this");
  assert.equal(await isPaused(), false);
  const kept = await page.evaluate(() => [Object.values(sessionStorage), localStorage.length, document.cookie]);
  assert.deepEqual(kept, [[tokens.read], 0, ""]);

  await button(page, "Sign out").click();
  await signIn(page, tokens.write);
  await shows(page.getByRole("alert"), "You lack the right to do this");
  assert.equal(await button(page, "Pause").count(), 0);

  await button(page, "Sign out").click();
  await signIn(page, tokens.admin);
  await button(page, "Pause").click();
  await button(page, "Resume").waitFor();
  assert.equal(await isPaused(), true);
  assert.doesNotMatch([...addresses, page.url()].join(), /secret/);

  await page.evaluate(() => sessionStorage.setItem(sessionStorage.key(0), "a-secret-that-was-revoked"));
  await shows(page.getByRole("alert"), "Your token no longer works.");
}, { tokens });
