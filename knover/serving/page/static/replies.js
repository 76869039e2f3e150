// Getting a reply, or a pair of them to compare. A reply goes on while the user looks at another conversation.

import { ServerError, postJson, streamChat } from "./api.js";
import { firstExchangeToSend, newReply, promptOf } from "./conversation.js";
import { askServer, server } from "./server.js";

const running = new Map(); // the AbortController of each conversation whose reply is being written

export function isBusy(conversation) {
  return running.has(conversation);
}

export function busyConversations() {
  return [...running.keys()];
}

export function stop(conversation) {
  running.get(conversation)?.abort();
}

/**
 * Add a reply to the last exchange, and fill it in. `onChange` is called at the start and as the text grows.
 * A reply that is stopped or fails keeps the text that it has.
 */
export async function writeReply(conversation, onChange) {
  const exchange = conversation.exchanges.at(-1);
  const { system, ...decoding } = conversation.settings;
  // Where the server's conf fixes the seed, a second try would repeat the first.
  if (exchange.replies.length) decoding.seed = Math.floor(Math.random() * 2 ** 31);
  const reply = newReply(system ?? "");
  exchange.replies = [...exchange.replies.filter((earlier) => earlier.content || earlier.reasoning), reply];
  exchange.shown = exchange.replies.length - 1;

  const controller = new AbortController();
  running.set(conversation, controller);
  onChange();
  try {
    await askServer(controller.signal); // it may have been restarted with another model
    reply.checksum = server.checksum;
    reply.firstExchange = firstExchangeToSend(conversation, reply.system, server.limits);
    if (reply.firstExchange) reply.notes.push("The oldest messages were not sent, as a request has no room for them.");
    const body = { ...decoding, messages: promptOf(conversation, exchange, reply) };
    if (conversation.compares && server.has_partner) {
      reply.comparison = await postJson("page/comparisons", body, controller.signal);
    } else {
      for await (const chunk of streamChat(body, controller.signal)) {
        addChunk(reply, chunk);
        onChange();
      }
    }
  } catch (error) {
    if (!(error instanceof ServerError)) throw error;
    if (!controller.signal.aborted) {
      const isTooLong = error.status === 413 || error.code === "context_length_exceeded";
      reply.ending = isTooLong ? "refused" : "failed";
      reply.error = error.message;
    }
  } finally {
    running.delete(conversation);
  }
  return reply;
}

function addChunk(reply, chunk) {
  reply.notes = [...new Set([...reply.notes, ...(chunk.notes ?? [])])];
  reply.sources = chunk.sources ?? reply.sources;
  const [choice] = chunk.choices;
  if (!choice) return;
  reply.content += choice.delta.content ?? "";
  reply.reasoning += choice.delta.reasoning_content ?? "";
  if (choice.finish_reason) reply.ending = choice.finish_reason === "length" ? "length" : "stop";
  if (choice.candidates) {
    reply.candidates = choice.candidates.map(compact);
    reply.scoreWeights = server.score_weights;
  }
}

/** The browser's storage is small, so a candidate keeps only what the page shows. */
function compact({ response_token_ids: tokenIds, logprobs, sources, ...candidate }) {
  return { ...candidate, length: tokenIds.length };
}
