// Signs the tab in. A module that imports this one runs only once that is done.
// The user and the service never change under a drawn page, which is loaded again instead.

import { LATEST_TOKEN, get, setStamp, tokenKey } from "./api.js";
import { button, byId, h, recall, remember } from "./dom.js";
import { complain, showConnection } from "./notices.js";

const RETRY = 2000; // milliseconds
const OLD_LINK = "That link no longer works: its token is wrong or out of date.";
const CHANGED = "The service has changed since this page was opened, so the page has started afresh.";

const fragmentOf = (address) => new URLSearchParams(address.split("#")[1]?.replaceAll("+", "%2B"));

/** What the service says about the token's user, or null if it has no such user. */
async function infoFor(token) {
  for (;;) {
    try {
      return await get("api/info", { token });
    } catch (error) {
      if (error.status === 401) return null;
      showConnection(`Reconnecting… ${error.message}`);
      await new Promise((resolve) => setTimeout(resolve, RETRY));
    }
  }
}

/** Gives this tab to the token's user, if there is one. Other tabs keep theirs. */
async function signIn(token) {
  const info = await infoFor(token);
  if (!info) return null;
  const before = sessionStorage.getItem("user");
  if (before && before !== info.user) history.replaceState(null, "", location.pathname);
  sessionStorage.setItem("user", info.user);
  for (const key of [tokenKey(), LATEST_TOKEN]) localStorage.setItem(key, token);
  return info;
}

async function stayWithUser() {
  const token = localStorage.getItem(tokenKey()) ?? "";
  const user = sessionStorage.getItem("user");
  if (!user) return signIn(token);
  const info = await infoFor(token);
  return info?.user === user ? info : null;
}

function signOut() {
  if (localStorage.getItem(LATEST_TOKEN) === localStorage.getItem(tokenKey())) localStorage.removeItem(LATEST_TOKEN);
  localStorage.removeItem(tokenKey());
  location.reload();
}

function askForToken(notice) {
  const field = h("input", { type: "password", "aria-label": "Token", required: true });
  const problem = h("p.bad", { role: "alert" }, notice);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await signIn(fragmentOf(field.value.trim()).get("token") ?? field.value)) location.reload();
    else problem.textContent = "That token is wrong or out of date. Copy it again, or paste the whole address.";
  };
  const advice = h("p", "Paste your token, or the address that the service printed when it last started.");
  const form = h("form.answers", { onsubmit }, field, h("button.primary", "Sign in"));
  document.body.replaceChildren(h("main.sign-in", h("h1", "Sign in to mini-agent"), advice, form, problem, byId("connection")));
  field.focus();
}

function drawUser(user) {
  byId("sidebar").append(h("p.account", h("b", { title: user }, user), button("button.plain", "Sign out", signOut)));
  if (user !== "local") byId("menu").append(h("small", user)); // on a phone, the list is out of sight
}

async function start() {
  const fragment = fragmentOf(location.href);
  const offered = fragment.get("token");
  fragment.delete("token");
  if (offered !== null) history.replaceState(null, "", fragment.size ? `#${fragment}` : location.pathname);
  const linked = offered && (await signIn(offered));
  const info = linked || (await stayWithUser());
  const isOldLink = offered && !linked;
  if (!info) {
    askForToken(isOldLink && OLD_LINK);
    return new Promise(() => {}); // signing in loads the page again
  }
  const hasChanged = (recall("stamp") ?? info.stamp) !== info.stamp;
  const notice = isOldLink ? `${OLD_LINK} You are still signed in as ${info.user}.` : hasChanged && CHANGED;
  if (notice) setTimeout(() => complain(new Error(notice))); // after the page's own start, which clears notices
  remember("stamp", info.stamp);
  setStamp(info.stamp);
  addEventListener("outdated", () => location.reload(), { once: true });
  drawUser(info.user);
  return info;
}

addEventListener("storage", ({ key }) => key === tokenKey() && location.reload());
addEventListener("hashchange", (event) => {
  if (!fragmentOf(event.newURL).has("token")) return;
  event.stopImmediatePropagation();
  history.replaceState(null, "", `${location.hash}&${fragmentOf(event.oldURL)}`); // the same user keeps their place
  location.reload();
});

export const info = await start();
