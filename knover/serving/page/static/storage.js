// JSON in the browser's storage, which may be full or switched off.

// Servers under different path prefixes of one host share a storage, and must not see each other's keys.
const PREFIX = `knover ${location.pathname} `;

class JsonStorage {
  #name;

  constructor(name) {
    this.#name = name;
  }

  /** Null if there is no such value, or none that can be read. */
  get(key) {
    return this.#use((storage) => JSON.parse(storage.getItem(PREFIX + key)), null);
  }

  /** Returns whether the value was stored. */
  set(key, value) {
    return this.#use((storage) => {
      storage.setItem(PREFIX + key, JSON.stringify(value));
      return true;
    }, false);
  }

  remove(key) {
    this.#use((storage) => storage.removeItem(PREFIX + key));
  }

  keys() {
    const own = this.#use(Object.keys, []).filter((key) => key.startsWith(PREFIX));
    return own.map((key) => key.slice(PREFIX.length));
  }

  #use(action, onFailure) {
    try {
      return action(window[this.#name]);
    } catch {
      return onFailure;
    }
  }
}

/** Lasts, and is shared by all tabs: conversations and settings. */
export const lastingStorage = new JsonStorage("localStorage");
/** Survives a reload, and ends with the tab: the API key and drafts. */
export const tabStorage = new JsonStorage("sessionStorage");
