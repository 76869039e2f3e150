// What the server offers, and the key that it may want first.

import { ServerError, getJson, serverEvents, setKey } from "./api.js";
import { byId } from "./dom.js";
import { announce } from "./notices.js";

/** The answer of page/settings. Until it has come, the page offers nothing that depends on it. */
export const server = { name: "knover", keeps_feedback: false, has_partner: false, defaults: {} };

/** Fires "changed" on `serverEvents` if the answer is new. */
export async function askServer(signal) {
  const before = JSON.stringify(server);
  Object.assign(server, await getJson("page/settings", signal));
  if (!byId("login").hidden) {
    byId("message").focus();
    byId("login").hidden = true;
  }
  if (JSON.stringify(server) !== before) serverEvents.dispatchEvent(new Event("changed"));
}

export function setUpLogin() {
  const field = byId("key");
  const problem = byId("key-problem");
  serverEvents.addEventListener("keyneeded", () => {
    byId("login").hidden = false;
    field.focus();
  });
  byId("login").addEventListener("submit", async (event) => {
    event.preventDefault();
    setKey(field.value);
    problem.textContent = ""; // so that a second wrong key is seen to fail too
    try {
      await askServer();
      field.value = "";
      field.removeAttribute("aria-invalid");
      announce("The key was accepted.");
    } catch (error) {
      if (!(error instanceof ServerError)) throw error;
      const isWrong = error.code === "invalid_api_key";
      problem.textContent = isWrong ? "That key is not right. Check it, and try again." : error.message;
      field.setAttribute("aria-invalid", isWrong);
      field.select();
    }
  });
}
