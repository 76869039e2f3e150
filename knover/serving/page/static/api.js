// Requests to the server. Whatever goes wrong becomes a ServerError, whose message is written for the user.

import { tabStorage } from "./storage.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const CUT_OFF = "The connection was lost before the reply was finished.";
const NOT_OURS = "The answer did not come from the chat server. If a proxy wants you to sign in, reload the page.";

/** Fires "keyneeded" when the server refuses a request for its key. */
export const serverEvents = new EventTarget();

export class ServerError extends Error {
  /** `code` is the server's own name for the error. It is null if the answer was not the server's. */
  constructor(message, status = null, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

let key = tabStorage.get("key") ?? "";

export function setKey(text) {
  key = text.trim();
  tabStorage.set("key", key);
}

export async function getJson(path, signal) {
  return readJson(await request(path, undefined, signal));
}

export async function postJson(path, body, signal) {
  return readJson(await request(path, body, signal));
}

/** The chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { ...body, stream: true, candidates: true }, signal);
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw new ServerError(NOT_OURS);
  const reader = response.body.getReader();
  const decoder = new TextDecoder();
  let pending = "";
  let nextPause = 0;
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(CUT_OFF);
    const lines = (pending + decoder.decode(value, { stream: true })).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield parseChunk(data);
    }
    // A stream that always has more to read would otherwise leave the browser no time for clicks.
    if (performance.now() > nextPause) {
      await new Promise((resume) => setTimeout(resume));
      nextPause = performance.now() + 20;
    }
  }
}

function parseChunk(data) {
  let chunk;
  try {
    chunk = JSON.parse(data);
  } catch {
    throw new ServerError(NOT_OURS);
  }
  if (chunk.error) throw new ServerError(chunk.error.message, null, chunk.error.code);
  return chunk;
}

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, one in each character. Without a key there is none, which leaves room for a proxy's own.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new ServerError(UNREACHABLE);
  }
  if (!response.ok) throw await errorOf(response);
  return response;
}

async function errorOf(response) {
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code === "invalid_api_key") {
    serverEvents.dispatchEvent(new Event("keyneeded"));
    return new ServerError("The server needs its API key.", status, error.code);
  }
  if (typeof error?.message === "string") return new ServerError(error.message, status, error.code);
  if (status === 413) return new ServerError("A proxy refused the request as too large (status 413).", status);
  if (status >= 500) return new ServerError(`The server is not answering (status ${status}). Try again.`, status);
  return new ServerError(`The request was refused before it reached the chat server (status ${status}).`, status);
}

async function readJson(response) {
  try {
    return await response.json();
  } catch (error) {
    throw new ServerError(error instanceof SyntaxError ? NOT_OURS : UNREACHABLE);
  }
}
