// Ratings, better replies and votes. Each changes the conversation only once the server has stored it.

import { postJson } from "./api.js";
import { promptOf } from "./conversation.js";

let lastRequest = Promise.resolve();

/** One request at a time, so that the file has a change of mind after what it changes. */
function inTurn(action) {
  lastRequest = lastRequest.then(action, action);
  return lastRequest;
}

/** What the server is told about a reply is always the whole of it: thumbs, a better reply, or neither. */
function send(conversation, exchange, reply, { label = null, better = null }) {
  const body = {
    id: reply.id,
    conversation_id: conversation.id,
    prompt: promptOf(conversation, exchange, reply),
    sources: reply.sources,
    reply: { content: reply.content, reasoning_content: reply.reasoning, is_unfinished: reply.ending !== "stop" },
    checksum: reply.checksum,
    label,
  };
  if (better) {
    body.better = { content: better.content, reasoning_content: better.reasoning, is_unfinished: better.isUnfinished };
    body.better_is_candidate = better.candidate !== null;
  }
  return inTurn(async () => {
    await postJson("page/feedback", body);
    Object.assign(reply, { label, better });
  });
}

/** A label of null takes back the thumbs, or the better reply. */
export function rate(conversation, exchange, reply, label) {
  return send(conversation, exchange, reply, { label });
}

export function pickCandidate(conversation, exchange, reply, index) {
  const { response, reasoning = "", demoted } = reply.candidates[index];
  const better = { content: response, reasoning, isUnfinished: demoted === "unfinished", candidate: index };
  return send(conversation, exchange, reply, { better });
}

export function writeBetter(conversation, exchange, reply, content) {
  const better = { content, reasoning: "", isUnfinished: false, candidate: null };
  return send(conversation, exchange, reply, { better });
}

/** The conversation goes on from the winner, or from A where there is none. */
export function vote(conversation, reply, choice) {
  return inTurn(async () => {
    const { comparison } = reply;
    let result;
    try {
      result = await postJson("page/votes", { id: comparison.id, conversation_id: conversation.id, choice });
    } catch (error) {
      if (error.code !== "comparison_expired") throw error;
      Object.assign(reply, { ending: "failed", error: error.message });
      return;
    }
    const side = result.choice === "b" ? "b" : "a";
    Object.assign(comparison, { choice: result.choice, names: { a: result.a.name, b: result.b.name } });
    Object.assign(reply, {
      content: comparison[side].content,
      reasoning: result[side].reasoning,
      ending: comparison[side].is_unfinished ? "length" : "stop",
      checksum: result[side].checksum,
      sources: result[side].sources,
      notes: [...reply.notes, ...result[side].notes],
    });
  });
}
