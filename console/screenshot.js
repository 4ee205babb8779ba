// Makes docs/console.png from a made-up shop that runs on a real server. Given a folder, it also puts there every
// page in light, dark and narrow. It needs what the tests need.

import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { launch, newPage } from "./test/support/browser.js";
import { Server } from "./test/support/server.js";

const README_PICTURE = fileURLToPath(new URL("../docs/console.png", import.meta.url));
const TICK_MS = 250;
const CHART_MS = 58_000;
const ITEMS = ["kettle", "teapot", "grinder", "scales", "filter papers", "milk jug"];
const SQL = "SELECT item, count(*) AS orders, sum(total) AS revenue\nFROM orders\nWHERE total > $1\n"
  + "GROUP BY item ORDER BY revenue DESC";
const LOOKS = {
  light: { colorScheme: "light", width: 1280 },
  dark: { colorScheme: "dark", width: 1280 },
  narrow: { colorScheme: "light", width: 390 },
};

let serial = 48_200;

function order(changes = {}, headers = []) {
  serial += 1;
  const item = ITEMS[(serial * 7) % ITEMS.length];
  const total = (500 + ((serial * 7919) % 9000)) / 100;
  const value = { id: serial, customer: `c-${1000 + ((serial * 31) % 97)}`, item, total, currency: "EUR", ...changes };
  return { key: value.customer, value, headers: [["ms", "40"], ...headers] };
}

const orders = (length) => Array.from({ length }, () => order());
const failing = (group, verdict, error) => [["group", group], [verdict, error]];

async function openShop(server) {
  await server.call("Streams/CreateStream", { stream: "orders", partitions: 4 });
  await server.produce("orders", [
    ...orders(200),
    order({ customer: "c-1042", total: "twelve" }, failing("billing", "hold", "total is not a number: 'twelve'")),
    order({ customer: "c-1077", currency: "XEU" }, failing("billing", "hold", "no exchange rate for XEU")),
    order({ customer: "c-2203" }, failing("shipping", "retry", "the carrier's API answered 503 Service Unavailable")),
    order({ customer: "c-2950" }, failing("billing", "reject", "no such customer")),
  ]);
  const columns = "id BIGINT, customer TEXT, item TEXT, total DECIMAL(12,2), currency TEXT";
  await server.command("table", "create", "orders", "--stream", "orders", "--columns", columns);
  await server.command("table", "seal", "orders");
  await server.work("orders", "billing", { held: 2 }, ["--window", "16"]);
  await server.work("orders", "shipping", { delayed: 1 }, ["--window", "5", "--backoff", "2m"]);
  await server.work("orders", "receipts", {}, ["--window", "7"]);
}

/** A steady trade, with one rush in it. */
async function trade(server, signal) {
  for (let tick = 0; !signal.aborted; tick += 1) {
    const rush = 40 * Math.exp(-(((tick - 90) / 24) ** 2));
    const placed = orders(Math.round(16 + 3 * Math.sin(tick / 9) + rush));
    await Promise.all([server.produce("orders", placed), sleep(TICK_MS)]);
  }
}

async function shootEveryPage(page, folder) {
  async function shoot(name) {
    for (const [look, { colorScheme, width }] of Object.entries(LOOKS)) {
      await page.emulateMedia({ colorScheme });
      await page.setViewportSize({ width, height: 800 });
      await page.screenshot({ path: join(folder, `${name}-${look}.png`), fullPage: true });
    }
  }
  const routes = ["", "groups", "groups/orders/billing", "streams", "streams/orders?from=end-3",
    "streams/orders.billing.dead", "tables", "tables/orders", "nodes", "sql"];
  for (const route of routes) {
    await page.goto(`#/${route}`);
    await page.locator(".card").first().waitFor();
    await page.locator(".loading").waitFor({ state: "detached" });
    if (route === "sql") {
      await page.getByLabel("SQL", { exact: true }).fill(SQL);
      await page.getByLabel("$1").fill("20");
      await page.keyboard.press("Control+Enter");
      await page.getByRole("region", { name: "Answer" }).waitFor();
    }
    await shoot(route.split("?")[0].replaceAll("/", "-") || "overview");
  }
  await page.goto("#/groups/orders/billing");
  await page.getByRole("button", { name: /^Skip \d/ }).first().click();
  await shoot("skip");
}

const server = await Server.start();
const browser = await launch();
const closing = new AbortController();
let trading;
try {
  await openShop(server);
  trading = trade(server, closing.signal);
  const { page } = await newPage(browser, `${server.url}/`, { viewport: { width: 1200, height: 848 } });
  await page.goto("");
  await sleep(CHART_MS);
  await page.screenshot({ path: README_PICTURE });
  if (process.argv[2]) await shootEveryPage(page, process.argv[2]);
} finally {
  closing.abort();
  await Promise.allSettled([trading, browser.close()]);
  await server.close();
}
