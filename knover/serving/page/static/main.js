// Puts the page together: which conversation is open, and what each control does to it.

import { ServerError, serverEvents } from "./api.js";
import { awaitsVote, newConversation, newExchange, shownReply, textOf } from "./conversation.js";
import { editReply, editSettings, setUpDialogs } from "./dialogs.js";
import { byId, homeOfFocus, icon, ignoringDoubleClicks, isTouchScreen } from "./dom.js";
import * as feedback from "./feedback.js";
import * as library from "./library.js";
import { announce, clearNotice, showNotice, showProblem } from "./notices.js";
import { busyConversations, isBusy, stop, writeReply } from "./replies.js";
import { askServer, server, setUpLogin } from "./server.js";
import { isListOpen, setListOpen, showList } from "./sidebar.js";
import { lastingStorage, tabStorage } from "./storage.js";
import { Transcript } from "./transcript.js";

const box = byId("message");
const transcript = new Transcript({ retry, undo, showReply, rate, pick, write, vote });
let current = null;

// Showing

function show(changedExchanges = []) {
  transcript.show(current, changedExchanges);
  showList(current, { open, remove });
  if (document.activeElement === byId("stop") && !isBusy(current)) homeOfFocus().focus();
  byId("stop").hidden = !isBusy(current);
  byId("send").setAttribute("aria-disabled", isBusy(current)); // a disabled button would drop the focus
  byId("compare").setAttribute("aria-pressed", current.compares);
  byId("open-settings").classList.toggle("changed", Object.keys(current.settings).length > 0);
}

/** A conversation that was deleted meanwhile stays deleted. */
function saveAndShow(conversation, changedExchanges = []) {
  if (conversation === current || library.find(conversation.id) === conversation) library.save(conversation);
  show(changedExchanges);
}

function showServer() {
  document.title = byId("name").textContent = server.name;
  byId("compare").hidden = !server.has_partner;
  byId("privacy").textContent = server.keeps_feedback ? "Feedback saves the conversation on the server." : "";
  show(current.exchanges);
  transcript.follow();
}

// Moving between conversations. The address ends in the open one's id, so Back and a reload find it again.

function openFromAddress() {
  const id = location.hash.slice(1);
  const found = library.find(id);
  if (id && !found) {
    history.replaceState(null, "", location.pathname + location.search);
    showNotice("That conversation was deleted, or is kept in another browser.");
  }
  const compares = current?.compares ?? false;
  current = found ?? { ...newConversation(lastingStorage.get("settings") ?? {}), compares };
  setDraft(tabStorage.get(draftKey()) ?? "");
  show();
}

/** Null opens a new chat. */
function open(conversation) {
  const hash = conversation ? `#${conversation.id}` : "";
  if (hash !== location.hash) history.pushState(null, "", location.pathname + location.search + hash);
  clearNotice();
  setListOpen(false);
  openFromAddress();
  (conversation ? homeOfFocus() : box).focus();
}

/** Only a conversation with messages is kept, and has an address. */
function updateAddress() {
  const hash = current.exchanges.length ? `#${current.id}` : "";
  history.replaceState(null, "", location.pathname + location.search + hash);
}

function remove(conversations) {
  for (const conversation of conversations) {
    stop(conversation);
    library.remove(conversation);
  }
  if (conversations.includes(current)) {
    history.replaceState(null, "", location.pathname + location.search);
    openFromAddress();
  }
  show();
  const restore = () => {
    conversations.forEach(library.save);
    if (conversations.length === 1) open(conversations[0]);
    show();
  };
  const what = conversations.length === 1 ? "The conversation is" : `${conversations.length} conversations are`;
  showNotice(`${what} deleted from this browser.`, { action: { label: "Restore", run: restore } });
  byId("banner-action").focus();
}

function takeChangesOfOtherTabs() {
  library.load(isBusy);
  if (current.exchanges.length && library.find(current.id) !== current) openFromAddress();
  else show();
}

// The message box

function draftKey() {
  return `draft ${current.exchanges.length ? current.id : "new"}`;
}

function setDraft(text) {
  box.value = text;
  keepDraft();
}

function keepDraft() {
  if (box.value) tabStorage.set(draftKey(), box.value);
  else tabStorage.remove(draftKey());
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

// Talking

function send() {
  const message = box.value.replace(/^\s*\n/, "").trimEnd(); // code keeps its indentation
  box.focus();
  if (!message || isBusy(current)) return;
  const last = current.exchanges.at(-1);
  if (last && awaitsVote(shownReply(last))) {
    showNotice("Vote on the two replies first, so that the conversation can go on from one of them.");
    return;
  }
  if (last) last.continuedWith = textOf(shownReply(last));
  setDraft("");
  current.exchanges.push(newExchange(message));
  updateAddress();
  answer(current);
}

async function answer(conversation) {
  clearNotice();
  conversation.updated = Date.now();
  const finished = writeReply(conversation, () => transcript.showGrowth());
  saveAndShow(conversation);
  transcript.scrollToEnd();
  announce("Waiting for the reply.");
  const reply = await finished;
  if (conversation === current) announce(spoken(reply));
  saveAndShow(conversation);
  if (conversation !== current) return;
  if (reply.comparison || reply.candidates.length > 1) transcript.followToLastExchange();
  else transcript.follow();
}

function spoken(reply) {
  if (reply.error) return reply.error;
  if (reply.comparison) return `Reply A: ${reply.comparison.a.content}\nReply B: ${reply.comparison.b.content}`;
  return reply.ending === "stopped" ? "Stopped." : `${server.name}: ${reply.content}`;
}

function retry() {
  homeOfFocus().focus();
  answer(current);
}

/** The message goes back into the box, in front of any draft. */
function undo() {
  const draft = box.value;
  setDraft("");
  const { message } = current.exchanges.pop();
  if (current.exchanges.length) current.exchanges.at(-1).continuedWith = null;
  const otherDraft = tabStorage.get(draftKey()); // that of a new chat, if this has just become one
  setDraft([message, draft, otherDraft].filter(Boolean).join("\n\n"));
  updateAddress();
  saveAndShow(current);
  box.focus();
  announce("The message is back in the box.");
}

function showReply(exchange, index) {
  exchange.shown = index;
  saveAndShow(current, [exchange]);
  announce(`Reply ${index + 1} of ${exchange.replies.length}. ${textOf(shownReply(exchange))}`);
}

// Feedback

async function giveFeedback(exchange, store, confirmation) {
  const conversation = current;
  try {
    await store(conversation);
  } catch (error) {
    if (!(error instanceof ServerError)) throw error;
    showProblem(`Not saved. ${error.message}`);
    return;
  }
  clearNotice();
  announce(confirmation());
  saveAndShow(conversation, [exchange]);
}

function rate(exchange, reply, label) {
  const confirmation = () => (label === null ? "Your feedback is taken back." : "Your rating is saved.");
  giveFeedback(exchange, (conversation) => feedback.rate(conversation, exchange, reply, label), confirmation);
}

function pick(exchange, reply, index) {
  if (index === null) {
    rate(exchange, reply, null);
    return;
  }
  const store = (conversation) => feedback.pickCandidate(conversation, exchange, reply, index);
  giveFeedback(exchange, store, () => "Your pick is saved.");
}

function write(exchange, reply) {
  const conversation = current;
  const onSaved = () => {
    announce("Your reply is saved.");
    saveAndShow(conversation, [exchange]);
  };
  editReply(reply, (text) => feedback.writeBetter(conversation, exchange, reply, text), onSaved);
}

function vote(exchange, reply, choice) {
  const confirmation = () => {
    const { names } = reply.comparison;
    return reply.error || `Your vote is saved. A was ${names.a}, and B was ${names.b}.`;
  };
  giveFeedback(exchange, (conversation) => feedback.vote(conversation, reply, choice), confirmation);
}

// Starting

function listen() {
  const onClick = (id, action) => byId(id).addEventListener("click", ignoringDoubleClicks(action));
  onClick("new", () => open(null));
  onClick("stop", () => stop(current));
  onClick("dismiss", clearNotice);
  onClick("toggle-list", () => setListOpen(!isListOpen()));
  onClick("download-all", () => library.download(library.newestFirst()));
  onClick("delete-all", () => remove(library.newestFirst()));
  onClick("to-end", () => {
    byId("scroller").focus();
    transcript.scrollToEnd();
  });
  onClick("compare", () => {
    current.compares = !current.compares;
    saveAndShow(current);
  });
  onClick("open-settings", () => {
    editSettings(current.settings, (settings) => {
      current.settings = settings;
      lastingStorage.set("settings", settings);
      saveAndShow(current);
    });
  });

  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  box.addEventListener("input", keepDraft);
  box.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari ends a composition before its Enter
    // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
    if (event.key === "Enter" && !event.shiftKey && !isComposing && !isTouchScreen()) {
      event.preventDefault();
      send();
    }
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing || document.querySelector("dialog[open]")) return;
    if (isListOpen()) {
      setListOpen(false);
      byId("toggle-list").focus();
    } else {
      stop(current);
    }
  });

  window.addEventListener("popstate", openFromAddress);
  window.addEventListener("storage", takeChangesOfOtherTabs);
  window.addEventListener("pageshow", takeChangesOfOtherTabs); // Back may revive a page that missed them
  // A phone may discard a hidden page without another event.
  const keepPartialReplies = () => busyConversations().forEach(library.save);
  document.addEventListener("visibilitychange", keepPartialReplies);
  window.addEventListener("pagehide", keepPartialReplies);
  // Leaving ends the requests anyway, and that would be reported as a lost connection.
  window.addEventListener("beforeunload", () => busyConversations().forEach(stop));
  serverEvents.addEventListener("changed", showServer);
}

async function connect() {
  try {
    await askServer();
  } catch (error) {
    if (!(error instanceof ServerError)) throw error;
    if (error.code !== "invalid_api_key") showProblem(error.message, { label: "Try again", run: connect });
  }
}

for (const control of document.querySelectorAll("[data-icon]")) control.append(icon(control.dataset.icon));
setUpDialogs();
setUpLogin();
library.load(isBusy);
openFromAddress();
listen();
connect();
