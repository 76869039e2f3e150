// A conversation as plain data, and what follows from it. It is stored as it is, so VERSION covers these shapes.

export const VERSION = 1;
const ROOM_FOR_SETTINGS = 1024; // bytes of a request that are not its messages

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12)); // randomUUID is missing on plain HTTP
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** `settings` has the system prompt as `system`, and decoding settings under the names that a request uses. */
export function newConversation(settings) {
  return { version: VERSION, id: newId(), updated: 0, settings, compares: false, exchanges: [] };
}

/** A user's message, and each reply that was tried for it. */
export function newExchange(message) {
  return {
    message,
    replies: [],
    shown: 0,
    // What later prompts have as this exchange's reply. It is fixed once the next message is sent, so that
    // feedback on a later reply always comes with the prompt that the model saw.
    continuedWith: null,
  };
}

export function newReply(system) {
  return {
    id: newId(),
    content: "",
    reasoning: "",
    // "stop", "length", "failed", "refused" or "stopped". The last is also right if the page is closed meanwhile.
    ending: "stopped",
    error: "",
    notes: [],
    candidates: [],
    scoreWeights: {}, // of the scores that chose among the candidates
    sources: [],
    system,
    firstExchange: 0, // the oldest that was sent
    label: null, // thumbs up or down
    better: null, // { content, reasoning, isUnfinished, candidate: its index, or null if the user wrote it }
    comparison: null, // { id, a, b }, and after the vote also { choice, names }
    checksum: null, // of the model that wrote it
  };
}

export function shownReply(exchange) {
  return exchange.replies[exchange.shown];
}

export function textOf(reply) {
  return (reply.better ?? reply).content;
}

export function awaitsVote(reply) {
  return Boolean(reply.comparison) && !reply.comparison.choice && !reply.error;
}

export function titleOf(conversation) {
  const words = conversation.exchanges[0].message.slice(0, 200).replace(/\s+/g, " ");
  return [...words].slice(0, 80).join("");
}

/** The messages that `reply` answers. */
export function promptOf(conversation, exchange, reply) {
  const earlier = conversation.exchanges.slice(reply.firstExchange, conversation.exchanges.indexOf(exchange));
  return [...systemMessages(reply.system), ...earlier.flatMap(contextOf), { role: "user", content: exchange.message }];
}

/** The index of the oldest exchange that a request for the last one has room for. */
export function firstExchangeToSend(conversation, system, limits) {
  const { exchanges } = conversation;
  const sizeOf = (messages) => new TextEncoder().encode(JSON.stringify(messages)).length;
  const always = [...systemMessages(system), { role: "user", content: exchanges.at(-1).message }];
  let count = always.length;
  let bytes = sizeOf(always) + ROOM_FOR_SETTINGS;
  for (let index = exchanges.length - 2; index >= 0; index -= 1) {
    const messages = contextOf(exchanges[index]);
    count += messages.length;
    bytes += sizeOf(messages);
    if (count > limits.turns || bytes > limits.bytes) return index + 1;
  }
  return 0;
}

function systemMessages(system) {
  return system ? [{ role: "system", content: system }] : [];
}

/** A message that the server refused is left out, or it would have every later one refused too. */
function contextOf(exchange) {
  if (shownReply(exchange).ending === "refused") return [];
  const reply = exchange.continuedWith ? [{ role: "assistant", content: exchange.continuedWith }] : [];
  return [{ role: "user", content: exchange.message }, ...reply];
}

/** One line of a `messages` file. Its marks keep training from copying a reply that is bad or unfinished. */
export function asRecord(conversation) {
  const messages = systemMessages(conversation.settings.system);
  for (const exchange of conversation.exchanges) {
    const reply = shownReply(exchange);
    if (reply.ending === "refused") continue;
    messages.push({ role: "user", content: exchange.message });
    if (textOf(reply)) messages.push(asMessage(reply));
  }
  return { messages };
}

function asMessage(reply) {
  const kept = reply.better ?? { ...reply, isUnfinished: reply.ending !== "stop" };
  const message = { role: "assistant", content: kept.content };
  if (kept.reasoning) message.reasoning_content = kept.reasoning;
  const facts = reply.sources.map(({ title, text }) => (title ? `${title}: ${text}` : text)); // as the model got them
  if (facts.length) message.knowledge = facts;
  if (reply.better) message.rejected = [{ role: "assistant", content: reply.content }];
  else if (reply.label !== null) message.label = reply.label;
  else if (reply.comparison?.choice === "both_bad") message.label = false;
  // Other programs know only the weight.
  if (kept.isUnfinished || message.label === false) message.weight = 0;
  return message;
}
