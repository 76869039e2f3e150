// The settings, and the editor for a better reply.

import { ServerError } from "./api.js";
import { textOf } from "./conversation.js";
import { byId } from "./dom.js";
import { server } from "./server.js";

const unsavedTexts = new WeakMap(); // by reply, so that Escape does not cost the user what they wrote

export function setUpDialogs() {
  for (const control of document.querySelectorAll("[data-closes]")) {
    control.addEventListener("click", () => control.closest("dialog").close());
  }
}

/** `onSave` gets the fields that are not empty. */
export function editSettings(settings, onSave) {
  const form = byId("settings").querySelector("form");
  const fields = [...form.querySelectorAll("[name]")];
  for (const field of fields) {
    field.value = settings[field.name] ?? "";
    const usual = server.defaults[field.name] ?? null;
    field.placeholder = usual === null ? "" : `default ${usual}`;
  }
  if (server.has_system_prompt) form.elements.system.placeholder = "The server's own";
  form.onsubmit = () => {
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value.trim());
    const filled = fields.filter((field) => field.value.trim());
    onSave(Object.fromEntries(filled.map((field) => [field.name, valueOf(field)])));
  };
  byId("settings").showModal();
}

/** The editor stays open until `save` has succeeded. `onSaved` is called once it has closed. */
export function editReply(reply, save, onSaved) {
  const dialog = byId("editor");
  const field = byId("better");
  const problem = byId("editor-problem");
  field.value = unsavedTexts.get(reply) ?? textOf(reply);
  field.oninput = () => unsavedTexts.set(reply, field.value);
  problem.textContent = "";
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    const text = field.value.trimEnd();
    if (!text || text.trim() === reply.content.trim()) {
      problem.textContent = text ? "This is the model's own reply. Change it, or cancel." : "Write a reply, or cancel.";
      return;
    }
    try {
      await save(text);
    } catch (error) {
      if (!(error instanceof ServerError)) throw error;
      problem.textContent = `Not saved. ${error.message}`;
      return;
    }
    unsavedTexts.delete(reply);
    dialog.close();
    onSaved();
  };
  dialog.showModal();
}
