// The conversations that this browser keeps. Each has a key of its own, so that tabs do not overwrite each other's.

import { VERSION, asRecord } from "./conversation.js";
import { element } from "./dom.js";
import { showProblem } from "./notices.js";
import { lastingStorage } from "./storage.js";

const KEY_PREFIX = "conversation ";
const NOT_SAVED =
  "This conversation could not be saved: the browser's storage is full or switched off. " +
  "Download it, or delete older ones.";

const conversations = new Map();
const unsaved = new Set(); // the ids of those that are newer here than in the storage

export function find(id) {
  return conversations.get(id);
}

export function newestFirst() {
  return [...conversations.values()].sort((first, second) => second.updated - first.updated);
}

/** A conversation without messages is not kept. */
export function save(conversation) {
  if (!conversation.exchanges.length) {
    remove(conversation);
    return;
  }
  conversations.set(conversation.id, conversation);
  if (lastingStorage.set(KEY_PREFIX + conversation.id, conversation)) {
    unsaved.delete(conversation.id);
  } else {
    unsaved.add(conversation.id);
    showProblem(NOT_SAVED, { label: "Download", run: () => download([conversation]) });
  }
}

export function remove(conversation) {
  conversations.delete(conversation.id);
  unsaved.delete(conversation.id);
  lastingStorage.remove(KEY_PREFIX + conversation.id);
}

/** Read the storage, which another tab may have changed. An unchanged conversation stays the same object. */
export function load(isBusy) {
  const stored = lastingStorage.keys().filter((key) => key.startsWith(KEY_PREFIX));
  const ids = new Set([...conversations.keys(), ...stored.map((key) => key.slice(KEY_PREFIX.length))]);
  for (const id of ids) {
    const known = conversations.get(id);
    if (unsaved.has(id) || (known && isBusy(known))) continue;
    const found = lastingStorage.get(KEY_PREFIX + id);
    if (found?.version !== VERSION) conversations.delete(id);
    else if (JSON.stringify(found) !== JSON.stringify(known)) conversations.set(id, found);
  }
}

/** As JSON Lines of `messages`, which training reads. */
export function download(chosen) {
  const lines = chosen.map((conversation) => `${JSON.stringify(asRecord(conversation))}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  const name = chosen.length === 1 ? `conversation-${chosen[0].id.slice(0, 6)}` : "conversations";
  element("a", { href, download: `${name}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
