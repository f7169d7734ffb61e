// The list of chats, and a chat's settings.

import { button, byId, element } from "./dom.js";
import { allChats, erase, load, save } from "./store.js";

const form = byId("settings-form");
const fields = [...form.elements].filter((field) => field.name);

for (const close of document.querySelectorAll("dialog .close"))
  close.addEventListener("click", () => close.closest("dialog").close());

// `chats` has the `current` one, and is told to `open` another or that its settings have changed.
export function connectDialogs(chats) {
  function row(chat) {
    const title = chat.turns[0]?.content.slice(0, 200) || (chat.turns[0]?.pictures ? "(a picture)" : "(empty)");
    const when = new Date(chat.changed).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
    const name = button(chat.deleted ? "restore" : "open", element("span", "title", title), element("time", "", when));
    const others = chat.deleted ? [button("restore", "Bring back"), button("erase", "Erase")] : [button("delete", "Delete")];
    const made = element("li", chat.id === chats.current().id ? "current" : "", name, ...others);
    made.dataset.id = chat.id;
    return made;
  }

  function list() {
    const all = allChats();
    byId("kept").replaceChildren(...all.filter((chat) => !chat.deleted).map(row));
    byId("deleted").replaceChildren(...all.filter((chat) => chat.deleted).map(row));
    byId("bin").hidden = !byId("deleted").children.length;
  }

  byId("open-chats").addEventListener("click", () => {
    list();
    byId("chats").showModal();
  });

  // The second click of a double one would fall on the row that has moved up.
  byId("chats").addEventListener("click", ({ target, detail }) => {
    const [action, id] = [target.closest("button")?.value, target.closest("li")?.dataset.id];
    if (!action || !id || detail > 1) return;
    if (action === "erase" && confirm("Erase this chat for good?")) erase(id);
    if (action === "delete" && id === chats.current().id) chats.open(null);
    const chat = load(id);
    if (chat && ["delete", "restore"].includes(action)) save({ ...chat, deleted: action === "delete" });
    if (chat && ["open", "restore"].includes(action)) {
      chats.open(id);
      byId("chats").close();
    }
    list();
  });

  byId("open-settings").addEventListener("click", () => {
    for (const field of fields) field.value = chats.current().settings[field.name] ?? "";
    byId("settings").showModal();
  });

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    const given = fields.filter((field) => field.value.trim());
    chats.setSettings(Object.fromEntries(given.map((field) => [field.name, valueOf(field)])));
    byId("settings").close();
  });
}
