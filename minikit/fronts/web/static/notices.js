// Tells the user of a failure, or of a lost connection.

import { byId } from "./dom.js";

export function complain(error) {
  byId("problem").hidden = !error;
  byId("problem").firstElementChild.textContent = error?.message ?? "";
}

export function showConnection(words) {
  byId("connection").hidden = !words;
  byId("connection").textContent = words;
}

/** The action, with any failure shown to the user. */
export const guarded = (action) => async () => {
  complain(null);
  try {
    await action();
  } catch (error) {
    complain(error);
  }
};

byId("problem").lastElementChild.addEventListener("click", () => complain(null));
