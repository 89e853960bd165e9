// Requests to the service, as this tab's user.
// The browser keeps a token for each user, and the latest one for tabs that have no user yet.

export const LATEST_TOKEN = "mini-agent-token";
const UNREACHABLE = "The service cannot be reached. Check that it is running, and try again.";
const SIGNED_OUT = "You are not signed in. Open the address that the service printed, or your own link.";
const OUTDATED = ["unauthorized", "service_changed", "unknown_event"];

let stamp = ""; // of the user and the service that this page was drawn for

class ApiError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const setStamp = (value) => (stamp = value);

export const tokenKey = () => [LATEST_TOKEN, sessionStorage.getItem("user")].filter(Boolean).join(":");

/** Gives the response, or throws an ApiError. If the page no longer fits the service, "outdated" fires on window. */
export async function send(url, { method = "GET", body, headers = {}, signal, token = localStorage.getItem(tokenKey()) } = {}) {
  const sent = { Authorization: `Bearer ${(token ?? "").replace(/[^ -~]/g, "")}`, ...headers };
  if (stamp) sent["Mini-Agent-Stamp"] = stamp;
  if (body) sent["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(url, { method, signal, headers: sent, body: JSON.stringify(body), cache: "no-store" });
  } catch {
    throw new ApiError(UNREACHABLE, 0);
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  if (OUTDATED.includes(answer?.error?.code)) dispatchEvent(new Event("outdated"));
  if (response.status === 401) throw new ApiError(SIGNED_OUT, 401);
  const fallback = `The service answered ${response.status}. Look at its log, and try again.`;
  throw new ApiError(answer?.error?.message ?? fallback, response.status);
}

async function json(url, options) {
  const text = await (await send(url, options)).text();
  return text ? JSON.parse(text) : null;
}

export const get = (url, options) => json(url, options);
export const post = (url, body = {}) => json(url, { method: "POST", body });
export const patch = (url, body) => json(url, { method: "PATCH", body });

/** `kind` is markdown, diff, command or text. */
export const render = async (text, kind) => (await post("api/render", { text, kind })).html;
