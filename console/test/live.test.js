import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { button, card, consoleTest, hasFigure, heldOrder, shows } from "./support/harness.js";
import { until } from "./support/server.js";

consoleTest("it says when the server is away, and goes on when it is back", async ({ server, page }) => {
  await page.goto("");
  await shows(page, "No streams yet");
  await server.produce("orders", [{ value: "first" }]);
  await server.call("Groups/CreateGroup", { stream: "orders", group: "billing" });
  await shows(card(page, "Needs attention"), "Start weirgate work orders --group billing");

  await server.down();
  await shows(page.getByRole("alert"), "The server does not answer");
  await shows(page.getByRole("alert"), /What is shown is from \d\d:\d\d:\d\d UTC/);
  await shows(page, "Not live");
  await shows(card(page, "Needs attention"), "1 behind");

  await server.up();
  await server.produce("orders", [{ value: "second" }]);
  await shows(card(page, "Needs attention"), "2 behind");
  await page.getByRole("alert").waitFor({ state: "detached" });

  await page.goto("#/groups/orders/gone");
  await shows(page.getByRole("alert"), "There is no such group");
  await page.goto("#/nowhere/%");
  await shows(page, "This address names no page");
});

consoleTest("polling leaves focus, selection and scroll alone", async ({ server, page }) => {
  await heldOrder(server);
  await page.goto("#/groups/orders/billing");
  await shows(page, '"total": "twelve"');
  await button(page, "Retry 0:0").focus();
  await card(page, "Held and delayed keys").getByRole("cell", { name: "4", exact: true }).evaluate((cell) => {
    getSelection().selectAllChildren(cell);
    scrollTo(0, 150);
  });
  await server.produce("orders", [{ key: "c-1" }, { key: "c-3", headers: [["hold", "another"]] }]);
  await hasFigure(page, "Held", "2");
  await hasFigure(page, "Lag", "7");
  const state = await page.evaluate(() => [document.activeElement.ariaLabel, String(getSelection()), scrollY]);
  assert.deepEqual(state, ["Retry 0:0", "4", 150]);
});

consoleTest("polls never overlap, and stop while the tab is hidden", async ({ page }) => {
  await page.clock.install();
  // Calls are counted in the page, where a call that was made cannot still be on its way.
  await page.addInitScript(() => {
    const realFetch = fetch;
    window.polls = { made: 0, answered: 0, gate: Promise.resolve() };
    window.fetch = async (url, options) => {
      if (!url.endsWith("/ListNodes")) return realFetch(url, options);
      polls.made += 1;
      await polls.gate;
      return realFetch(url, options).finally(() => (polls.answered += 1));
    };
  });
  const made = () => page.evaluate(() => polls.made);
  const setHidden = (value) => page.evaluate((hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
    return polls.made;
  }, value);
  await page.goto("#/nodes");
  await shows(card(page, "All nodes"), "Alive");

  const beforeHiding = await setHidden(true);
  await until("no poll is under way", () => page.evaluate(() => polls.made === polls.answered));
  await page.clock.runFor(60_000);
  assert.equal(await made(), beforeHiding);

  await page.evaluate(() => void (polls.gate = new Promise((open) => (polls.open = open))));
  await setHidden(false);
  await until("it polls again", async () => (await made()) === beforeHiding + 1);
  await page.clock.runFor(10_000);
  assert.equal(await setHidden(false), beforeHiding + 1);
  await page.evaluate(() => polls.open());
  await until("the next poll follows", async () => (await made()) > beforeHiding + 1);
});

async function proxyWithPrefix(server, t) {
  const proxy = createServer((incoming, outgoing) => {
    const { method, headers, url } = incoming;
    const forwarded = request(server.url + url.replace("/ops/weirgate", ""), { method, headers }, (answer) => {
      answer.pipe(outgoing.writeHead(answer.statusCode, answer.headers));
    });
    incoming.pipe(forwarded.on("error", () => outgoing.writeHead(502).end("Bad Gateway")));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  t.after(() => proxy.close().closeAllConnections());
  return `http://127.0.0.1:${proxy.address().port}/ops/weirgate/`;
}

consoleTest("it works under a proxy's path, and knows the proxy's error for one", async ({ server, page }) => {
  await server.produce("orders", [{ value: "behind a proxy" }]);
  await page.goto("#/streams");
  await page.getByRole("link", { name: "orders" }).click();
  await shows(card(page, "Records"), "behind a proxy");
  await server.down();
  await button(page, "Read").click();
  await shows(card(page, "Records"), "Something other than weirgate answered, with status 502.");
}, { front: proxyWithPrefix });
