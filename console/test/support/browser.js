// Opens the console in Chromium, and notes whatever it must never do.
//
// With CONSOLE_FROM_DISK=1 its files come from static/, under the server's policy, so no new binary is needed.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

const STATIC = fileURLToPath(new URL("../../static", import.meta.url));
const POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
  + "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

export function launch() {
  const folders = process.env.PATH.split(delimiter);
  const candidates = ["chromium", "chromium-browser"].flatMap((name) => folders.map((folder) => join(folder, name)));
  const executablePath = candidates.find(existsSync);
  if (!executablePath) throw new Error("chromium is not on PATH");
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  return chromium.launch({ executablePath, args });
}

/** `faults` gathers script errors, breaches of the policy, and requests for anything outside `base`. */
export async function newPage(browser, base, options = {}) {
  const context = await browser.newContext({ baseURL: base, viewport: { width: 1280, height: 800 }, ...options });
  context.setDefaultTimeout(15_000);
  if (process.env.CONSOLE_FROM_DISK) {
    await context.route((url) => url.href.split("#")[0] === base || url.href.startsWith(`${base}console/`), (route) => {
      const name = new URL(route.request().url()).pathname.split("/").at(-1) || "index.html";
      return route.fulfill({ path: join(STATIC, name), headers: { "Content-Security-Policy": POLICY } });
    });
  }
  const page = await context.newPage();
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("dialog", (dialog) => faults.push(`a script opened a ${dialog.type()}`));
  page.on("request", (request) => request.url().startsWith(base) || faults.push(`it asked for ${request.url()}`));
  page.on("console", (message) => {
    // Chromium logs each call that fails, and some are meant to.
    const isOfCall = message.location().url.includes("/weirgate.v1.");
    if (message.type() === "error" && !isOfCall) faults.push(`${message.text()} (${message.location().url})`);
  });
  return { page, faults };
}
