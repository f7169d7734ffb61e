// The chats in this browser's storage. Each has a key of its own, so tabs do not undo each other.
//
// A chat is { version, id, changed, deleted, settings, turns }. A turn is { role, content }. A
// question may also have `pictures`, as ids for pictures.js, and a reply has what reply.js gives it.

const VERSION = 1;
const PREFIX = "pipeline-run chat ";
const unsaved = new Map(); // what the browser would not store lasts until a reload

export const hasUnsaved = () => unsaved.size > 0;

export function newChat(settings = {}, turns = []) {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  return { version: VERSION, id, changed: Date.now(), deleted: false, settings, turns };
}

export function save(chat) {
  try {
    localStorage.setItem(PREFIX + chat.id, JSON.stringify(chat));
    unsaved.delete(chat.id);
  } catch {
    unsaved.set(chat.id, chat);
  }
}

// Null for one that is absent, damaged, or of a later release, which is then left as it is.
export function load(id) {
  try {
    const chat = unsaved.get(id) ?? JSON.parse(localStorage.getItem(PREFIX + id));
    return chat.version === VERSION && chat.settings && Array.isArray(chat.turns) ? chat : null;
  } catch {
    return null;
  }
}

export function erase(id) {
  unsaved.delete(id);
  try {
    localStorage.removeItem(PREFIX + id);
  } catch {}
}

// The latest first.
export function allChats() {
  const ids = new Set(unsaved.keys());
  try {
    for (const key of Object.keys(localStorage))
      if (key.startsWith(PREFIX)) ids.add(key.slice(PREFIX.length));
  } catch {}
  return [...ids].map(load).filter(Boolean).sort((one, other) => other.changed - one.changed);
}

export function whenAnotherTabChanges(act) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && act(key.slice(PREFIX.length)));
}
