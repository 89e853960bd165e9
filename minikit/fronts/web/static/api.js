// Requests to the service, with the token.

const TOKEN_KEY = "mini-agent-token";
const UNREACHABLE = "The service cannot be reached. Check that it is running, and try again.";

class ApiError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const setToken = (token) => localStorage.setItem(TOKEN_KEY, token);

/** Gives the response, or throws an ApiError. A refused token also fires "unauthorized" on window. */
export async function send(url, { method = "GET", body, headers = {}, signal } = {}) {
  const token = (localStorage.getItem(TOKEN_KEY) ?? "").replace(/[^ -~]/g, "");
  const sent = { Authorization: `Bearer ${token}`, ...headers };
  if (body) sent["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(url, { method, signal, headers: sent, body: JSON.stringify(body), cache: "no-store" });
  } catch {
    throw new ApiError(UNREACHABLE, 0);
  }
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const answer = await response.json().catch(() => null);
  const fallback = `The service answered ${response.status}. Look at its log, and try again.`;
  throw new ApiError(answer?.error?.message ?? fallback, response.status);
}

async function json(url, options) {
  const text = await (await send(url, options)).text();
  return text ? JSON.parse(text) : null;
}

export const get = (url) => json(url);
export const post = (url, body = {}) => json(url, { method: "POST", body });
export const patch = (url, body) => json(url, { method: "PATCH", body });

/** `kind` is markdown, diff, command or text. */
export const render = async (text, kind) => (await post("api/render", { text, kind })).html;
