// The header that all pages share: links to the other pages and sites, and the signed-in user.

/** @import { Identity } from "./messages.js" */
import { buildAbsoluteUrl, getJson, postJson, sleepFor, toError } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { isWallDisplay, queryParameters } from "./store.js";

const PAGES = [
  { name: "Today", file: "" },
  { name: "Staff", file: "staff.html" },
  { name: "Plan", file: "plan.html" },
  { name: "Yesterday", file: "yesterday.html" },
  { name: "Capacity", file: "capacity.html" },
  { name: "Import", file: "import.html" },
  { name: "Status", file: "status.html" },
];
const RETRY_INTERVAL_MS = 2000;

/**
 * The response of /api/me, which `renderShell` fetches.
 * @type {Identity}
 */
let identity;

/** Returns whether to show controls that write. A wall display is read-only, whoever is signed in. */
export function canWrite() {
  return identity.sites[getCurrentSite()] === "write" && !isWallDisplay;
}

/**
 * Adds the navigation and the account around the existing content of `<header id="shell">`.
 * @returns {Promise<boolean>} False if the user cannot read the requested site. The page then shows only that error.
 */
export async function renderShell() {
  identity = await fetchIdentityWithRetry();
  // Every request names the site on display, since the default changes if another person signs in.
  queryParameters.set("site", getCurrentSite());
  const header = getElement("shell");
  header.prepend(
    createElement("span.brand", {}, "orcast"),
    createElement("nav.pages.desk", { "aria-label": "Pages" }, PAGES.map(createPageLink)),
  );
  if (Object.keys(identity.sites).length > 1) {
    header.append(createElement("nav.sites", { "aria-label": "Sites" }, createSiteLinks()));
  }
  if (identity.kind !== "local") header.append(createAccountInfo());
  const isSiteReadable = Object.hasOwn(identity.sites, getCurrentSite());
  if (!isSiteReadable) document.body.replaceChildren(createUnknownSiteNotice());
  return isSiteReadable;
}

/**
 * Returns the page's query string with `changes` applied. A null value removes its parameter.
 * @param {Record<string, string | null>} changes
 */
export function buildQueryString(changes) {
  const search = new URLSearchParams(queryParameters);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) search.delete(name);
    else search.set(name, value);
  }
  return `?${search}`;
}

function getCurrentSite() {
  return queryParameters.get("site") ?? Object.keys(identity.sites)[0];
}

async function fetchIdentityWithRetry() {
  while (true) {
    try {
      return await getJson("me");
    } catch {
      await sleepFor(RETRY_INTERVAL_MS);
    }
  }
}

/** @param {{ name: string, file: string }} page */
function createPageLink({ name, file }) {
  const currentFile = location.pathname.split("/").at(-1)?.replace("index.html", "");
  const site = queryParameters.get("site");
  const search = site === null ? "" : `?${new URLSearchParams({ site })}`;
  return createElement("a", { href: `./${file}${search}`, "aria-current": file === currentFile && "page" }, name);
}

function createSiteLinks() {
  return Object.keys(identity.sites).map((site) =>
    createElement("a", { href: buildQueryString({ site }), "aria-current": site === getCurrentSite() && "true" }, site),
  );
}

function createAccountInfo() {
  const isReadOnly = identity.sites[getCurrentSite()] === "read";
  return createElement(
    "div.account.desk",
    {},
    createElement("span", { id: "user-name" }, identity.name),
    isReadOnly && createElement("span.tag", {}, "Read only"),
    isReadOnly && identity.kind === "token" && createElement("a", { href: "token?write=true" }, "Use another token"),
    identity.kind === "person" && createSignOutButton(),
  );
}

function createSignOutButton() {
  const errorMessage = createElement("span.error", { role: "alert" });
  const button = createElement("button.link", {}, "Sign out");
  button.addEventListener("click", async () => {
    try {
      await postJson(buildAbsoluteUrl("sign-out"), {});
      location.assign("signed-out");
    } catch (error) {
      errorMessage.textContent = `Not signed out. ${toError(error).message}`;
    }
  });
  return [button, errorMessage];
}

function createUnknownSiteNotice() {
  return createElement(
    "main.notice",
    {},
    createElement("p.brand", {}, "orcast"),
    createElement("h1", {}, `There is no site called “${getCurrentSite()}” for you to see`),
    createElement("p", {}, "Choose one of these:"),
    createElement("p.choices", {}, createSiteLinks()),
  );
}
