// How a message and its reply look. `actions` has what the buttons do; main.js provides it.

import { awaitsVote, shownReply, textOf } from "./conversation.js";
import { candidatesView, plainText, section, sourcesView } from "./details.js";
import { button, element, iconButton, note } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { copyButton } from "./notices.js";
import { server } from "./server.js";

const CHOICES = { a: "A is better", b: "B is better", tie: "About the same", both_bad: "Both are bad" };

export function exchangeParts(exchange, { isLast, isWriting }, actions) {
  const reply = shownReply(exchange);
  const message = element("article", { class: "user" }, speaker("You"), plainText(exchange.message));
  const answer = element("article", { class: "assistant", "aria-busy": isWriting }, speaker(server.name));
  const parts = isWriting ? growingParts(reply) : finishedParts(exchange, reply, isLast, actions);
  answer.append(...parts.filter(Boolean));
  return [message, answer];
}

/** Bring the text of a reply that is being written up to date. */
export function showGrowth(view, reply) {
  const reasoning = view.querySelector(".reasoning");
  reasoning.hidden = !reply.reasoning;
  if (reply.reasoning) reasoning.lastChild.textContent = reply.reasoning;
  renderMarkdown(view.querySelector(".markdown"), reply.content);
}

/** A heading that only a screen reader meets, to move from message to message by. */
function speaker(name) {
  return element("h2", { class: "visually-hidden" }, name);
}

function markdown(text) {
  return renderMarkdown(element("div", { class: "markdown" }), text);
}

function reasoningView(text) {
  const view = section("reasoning", "Reasoning", plainText(text));
  view.hidden = !text;
  return view;
}

function growingParts(reply) {
  return [reasoningView(reply.reasoning), markdown(reply.content)];
}

function finishedParts(exchange, reply, isLast, actions) {
  const hasOpenComparison = reply.comparison && !reply.comparison.choice;
  const onPick = server.keeps_feedback ? (index) => actions.pick(exchange, reply, index) : null;
  const buttons = [...replyButtons(exchange, reply, actions), isLast && lastButtons(exchange, actions)];
  return [
    reasoningView((reply.better ?? reply).reasoning),
    hasOpenComparison ? pairView(reply.comparison) : markdown(textOf(reply)),
    awaitsVote(reply) && ballot(exchange, reply, actions),
    reply.error && element("p", { class: "error" }, reply.error),
    ...notesOn(exchange, reply).map(note),
    element("div", { class: "row actions" }, buttons),
    reply.better && section("original", "The original reply", markdown(reply.content)),
    reply.comparison?.choice && section("compared", "Both replies", pairView(reply.comparison)),
    sourcesView(reply.sources),
    candidatesView(reply, onPick),
  ];
}

function notesOn(exchange, reply) {
  const notes = [...reply.notes];
  if (reply.comparison?.choice) {
    const { choice, names } = reply.comparison;
    notes.push(`Your vote: ${CHOICES[choice]}. A was ${names.a}, and B was ${names.b}.`);
  }
  if (reply.better) {
    notes.push(reply.better.candidate === null ? "You wrote this reply." : "You picked this reply.");
  } else if (reply.ending === "length") {
    notes.push("The reply reached the limit on its length.");
  } else if (reply.ending === "refused") {
    notes.push("This message is left out of the conversation.");
  } else if (reply.ending === "stopped" && !reply.comparison) {
    notes.push("Stopped.");
  } else if (reply.ending === "stop" && !reply.content) {
    notes.push("The reply is empty.");
  }
  if (reply.better ? reply.better.isUnfinished : reply.label && reply.ending !== "stop") {
    notes.push("Training leaves it out, as it is unfinished. You can write an ending for it.");
  }
  if (exchange.continuedWith !== null && exchange.continuedWith !== textOf(reply)) {
    notes.push("The conversation went on from the reply that stood here before.");
  }
  return notes;
}

function replyButtons(exchange, reply, actions) {
  if (!reply.content.trim()) return [];
  const copy = copyButton("Copy reply", textOf(reply));
  if (!server.keeps_feedback) return [copy];
  const thumb = (name, label, value) => {
    const toggle = () => actions.rate(exchange, reply, reply.label === value ? null : value);
    return iconButton(name, label, toggle, { "aria-pressed": reply.label === value });
  };
  const write = iconButton("write", "Write a better reply", () => actions.write(exchange, reply));
  if (reply.better) {
    return [write, copy, button("Restore the original", () => actions.rate(exchange, reply, null), { class: "quiet" })];
  }
  return [thumb("thumb-up", "Good reply", true), thumb("thumb-down", "Bad reply", false), write, copy];
}

/** Only the last exchange can be tried again or taken back. */
function lastButtons(exchange, actions) {
  const count = exchange.replies.length;
  const step = (name, label, by) => {
    const onclick = () => actions.showReply(exchange, (exchange.shown + by + count) % count);
    return iconButton(name, label, null, { onclick });
  };
  const versions = element(
    "span",
    { class: "row versions" },
    step("previous", "Previous reply", -1),
    `${exchange.shown + 1} of ${count}`,
    step("next", "Next reply", 1),
  );
  return element(
    "span",
    { class: "row" },
    button("Retry", actions.retry, { class: "quiet" }),
    button("Undo", actions.undo, { class: "quiet", title: "Take the message back into the box" }),
    count > 1 && versions,
  );
}

function pairView(comparison) {
  const side = (name) => {
    const { content, is_unfinished: isUnfinished } = comparison[name];
    const title = [`Reply ${name.toUpperCase()}`, comparison.names?.[name]].filter(Boolean).join(": ");
    const ending = isUnfinished && note("It reached the limit on its length.");
    return element("div", { class: "side" }, element("h3", {}, title), markdown(content), ending);
  };
  return element("div", { class: "pair" }, side("a"), side("b"));
}

function ballot(exchange, reply, actions) {
  const choose = ([choice, label]) => button(label, () => actions.vote(exchange, reply, choice));
  return element("div", { class: "ballot", role: "group", "aria-label": "Vote" }, Object.entries(CHOICES).map(choose));
}
