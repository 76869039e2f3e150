// Telling the user what has happened: in a banner, and through a screen reader.

import { byId, element, homeOfFocus, iconButton } from "./dom.js";

/** For screen readers alone. A new element is read out even if its text is the same as the last one's. */
export function announce(text) {
  byId("announcements").replaceChildren(element("span", {}, text));
}

/** `action` is an optional { label, run }. The banner stays until it is dismissed or something else happens. */
export function showNotice(text, { isError = false, action = null } = {}) {
  byId("banner").hidden = false;
  byId("banner-text").textContent = text;
  byId("banner-text").classList.toggle("error", isError);
  const control = byId("banner-action");
  control.hidden = !action;
  control.textContent = action?.label ?? "";
  control.onclick = () => {
    clearNotice();
    action.run();
  };
  announce(text);
}

export function showProblem(text, action = null) {
  showNotice(text, { isError: true, action });
}

export function clearNotice() {
  if (byId("banner").contains(document.activeElement)) homeOfFocus().focus();
  byId("banner").hidden = true;
}

/** Null where the browser has no clipboard to offer, as on plain HTTP to another machine. */
export function copyButton(label, text) {
  if (!navigator.clipboard) return null;
  return iconButton("copy", label, async ({ currentTarget }) => {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      showProblem("The browser did not allow copying. Select the text, and copy it yourself.");
      return;
    }
    announce("Copied.");
    currentTarget.classList.add("done");
    setTimeout(() => currentTarget.classList.remove("done"), 1500);
  });
}
