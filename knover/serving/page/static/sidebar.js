// The list of conversations. On a narrow screen it takes the place of the chat while it is open.

import { titleOf } from "./conversation.js";
import { byId, element, iconButton, rebuild } from "./dom.js";
import { download, newestFirst } from "./library.js";

export function setListOpen(isOpen) {
  document.body.classList.toggle("listing", isOpen);
  byId("toggle-list").setAttribute("aria-expanded", isOpen);
}

export function isListOpen() {
  return document.body.classList.contains("listing");
}

export function showList(current, { open, remove }) {
  const items = newestFirst().map((conversation) => {
    const { id } = conversation;
    const title = titleOf(conversation);
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // in a new tab or window
      event.preventDefault();
      open(conversation);
    };
    const isCurrent = id === current.id ? "page" : null;
    const named = (verb) => ({ "data-name": `${verb} ${id}`, title: verb });
    return element(
      "li",
      {},
      element("a", { href: `#${id}`, dir: "auto", "aria-current": isCurrent, "data-name": id, onclick }, title),
      iconButton("download", `Download: ${title}`, () => download([conversation]), named("Download")),
      iconButton("delete", `Delete: ${title}`, () => remove([conversation]), named("Delete")),
    );
  });
  rebuild(byId("conversations"), items, byId("new"));
  byId("no-conversations").hidden = items.length > 0;
  byId("list-actions").hidden = items.length === 0;
}
