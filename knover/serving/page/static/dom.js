// Building elements. Text always goes in as text nodes: the page's security policy forbids parsing markup.

const SVG = "http://www.w3.org/2000/svg";
const THUMB = "M3 11h4v9H3zM7 11l4-7h1a2 2 0 0 1 2 2l-.7 3.5H19a2 2 0 0 1 2 2.4l-1.3 6.5a2 2 0 0 1-2 1.6H7";
// Outlines on a grid of 24 by 24.
const ICONS = {
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  down: "M12 5v14M6 13l6 6 6-6",
  download: "M12 4v11M7 10l5 5 5-5M5 20h14",
  menu: "M4 7h16M4 12h16M4 17h16",
  next: "M9 6l6 6-6 6",
  plus: "M12 5v14M5 12h14",
  previous: "M15 6l-6 6 6 6",
  settings: "M4 8h9M19 8h1M4 16h1M11 16h9M16 5a3 3 0 1 0 0 6 3 3 0 0 0 0-6M8 13a3 3 0 1 0 0 6 3 3 0 0 0 0-6",
  "thumb-down": THUMB,
  "thumb-up": THUMB,
  write: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
};

export function byId(id) {
  return document.getElementById(id);
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** Where the focus goes when its control has gone. On a touch screen, the box would raise the keyboard. */
export function homeOfFocus() {
  return byId(isTouchScreen() ? "scroller" : "message");
}

/** An attribute named onclick, or the like, is a listener. Attributes and children that are null are left out. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) made.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) made.append(child);
  }
  return made;
}

export function icon(name) {
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", "0 0 24 24");
  picture.setAttribute("aria-hidden", "true");
  picture.classList.add(name);
  picture.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", ICONS[name]);
  return picture;
}

/** The second half of a double click would take back the first, or hit the button that has moved into its place. */
export function ignoringDoubleClicks(action) {
  return (event) => {
    if (event.detail < 2) action(event);
  };
}

/** `data-name` lets the focus find the button again after its part of the page is rebuilt. */
export function button(label, action, attributes = {}) {
  return element("button", { "data-name": label, onclick: ignoringDoubleClicks(action), ...attributes }, label);
}

export function iconButton(name, label, action, attributes = {}) {
  const made = button(label, action, { class: "icon", "aria-label": label, title: label, ...attributes });
  made.replaceChildren(icon(name));
  return made;
}

export function note(text) {
  return element("p", { class: "note" }, text);
}

/** Replace an element's children. Open sections stay open, and the focus returns to the control of the same name. */
export function rebuild(parent, children, fallbackFocus) {
  const hadFocus = parent.contains(document.activeElement);
  const focusedName = document.activeElement?.dataset.name;
  const openNames = [...parent.querySelectorAll("details[open] > summary")].map((summary) => summary.dataset.name);
  parent.replaceChildren(...children.filter(Boolean));
  for (const summary of parent.querySelectorAll("summary")) {
    summary.parentElement.open = openNames.includes(summary.dataset.name);
  }
  if (hadFocus) {
    const twin = [...parent.querySelectorAll("[data-name]")].find((control) => control.dataset.name === focusedName);
    (twin ?? fallbackFocus).focus({ preventScroll: true });
  }
}
