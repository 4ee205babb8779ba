// Opens the page that the address names, keeps it polled, and draws the frame around it.

/** @import { Context, Lags, Page } from "./page.js" */
import { loadConsumers } from "./consumers.js";
import { h, mount, redraw, spelledOut } from "./dom.js";
import { clock, number } from "./format.js";
import { groupPage } from "./group-page.js";
import { groupsPage } from "./groups-page.js";
import { remember } from "./history.js";
import { Poll } from "./loading.js";
import { nodesPage } from "./nodes-page.js";
import { decline, operationsView } from "./operations.js";
import { overviewPage } from "./overview-page.js";
import { currentRoute, href } from "./routes.js";
import { signOut, token } from "./session.js";
import { signInForm } from "./sign-in.js";
import { sqlPage } from "./sql-page.js";
import { streamPage } from "./stream-page.js";
import { streamsPage } from "./streams-page.js";
import { tablePage } from "./table-page.js";
import { tablesPage } from "./tables-page.js";
import { themeSwitch } from "./theme.js";
import { button, empty, failure, heading, loading } from "./widgets.js";

const SECTIONS = { "": "Overview", groups: "Groups", streams: "Streams", tables: "Tables", sql: "SQL", nodes: "Nodes" };

/** @returns {Page<object>} */
function missingPage() {
  const view = () => [heading("No such page"), empty("This address names no page", "Choose one above.")];
  return { title: "No such page", load: async () => ({}), view };
}

/**
 * By section, and the number of names after it.
 * @type {{ [shape: string]: (context: Context, ...names: string[]) => Page<any> }}
 */
const PAGES = {
  "/0": overviewPage,
  "groups/0": groupsPage,
  "groups/2": groupPage,
  "streams/0": streamsPage,
  "streams/1": streamPage,
  "tables/0": tablesPage,
  "tables/1": tablePage,
  "sql/0": sqlPage,
  "nodes/0": nodesPage,
};

/** @type {Poll<Lags>} */
const lags = new Poll(async (signal) => {
  const report = await loadConsumers(signal);
  remember(report.all);
  return report;
});
let visits = 0;
let current = openPage();

const signIn = signInForm(() => {
  lags.error = undefined;
  lags.now();
  navigate();
});

function openPage() {
  const { path: [section = "", ...names], query } = currentRoute();
  const makePage = PAGES[`${section}/${names.length}`] ?? missingPage;
  const page = makePage({ query, lags: () => lags.value, refresh }, ...names);
  document.title = `${spelledOut(page.title)} · weirgate`;
  return { section, page, poll: new Poll(page.load), visit: (visits += 1) };
}

function refresh() {
  lags.now();
  current.poll.now();
}

function focusMain() {
  document.querySelector("main")?.focus({ preventScroll: true });
}

function navigate() {
  decline();
  current.poll.stop();
  current.page.close?.();
  current = openPage();
  redraw();
  focusMain();
  scrollTo(0, 0);
}

function content() {
  const { page, poll } = current;
  const error = poll.error ?? lags.error;
  // What was last known is still of use, unless it is gone or forbidden.
  const isVoid = /^(NO_SUCH_|PERMISSION_DENIED)/.test(poll.error?.reason ?? "");
  if (poll.value === undefined || isVoid) {
    return [heading(page.title), poll.error ? failure(poll.error, "This page keeps trying.") : loading()];
  }
  const { at } = poll.error ? poll : lags;
  const age = at > 0 ? `What is shown is from ${clock(at)}. ` : "";
  return [error && failure(error, `${age}This page keeps trying.`), page.view(poll.value)];
}

function navigation() {
  const troubled = lags.value?.troubled.length ?? 0;
  return h("nav", { "aria-label": "Pages" }, Object.entries(SECTIONS).map(([section, title]) => {
    return h("a", { href: href([section]), "aria-current": section === current.section ? "page" : undefined },
      title,
      section === "" && troubled > 0 && h("span.tally", { title: "Consumers in trouble" }, number(troubled)));
  }));
}

function view() {
  const errors = [lags.error, current.poll.error];
  const needsToken = errors.some((error) => error?.reason === "UNAUTHENTICATED");
  const isLive = !errors.some(Boolean);
  return [
    h("button.button.skip-link", { onclick: focusMain }, "Skip to the content"),
    h("header.top", {},
      h("span.brand", {}, h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), "weirgate"),
      !needsToken && navigation(),
      h("div.tools", {},
        !needsToken && h(`span.pulse.${isLive ? "good" : "bad"}`, {}, isLive ? "Live" : "Not live"),
        themeSwitch(),
        token() && button("Sign out", signOut))),
    h("main", { tabindex: -1 }, needsToken ? signIn() : h("div.page", { key: current.visit }, content())),
    operationsView(),
  ];
}

addEventListener("hashchange", navigate);
mount(/** @type {Element} */ (document.getElementById("app")), view);
