// The chat box. The screen and each request are both made from `chat`, so they cannot differ.

import { connectDialogs } from "./dialogs.js";
import { byId, copy, element, update } from "./dom.js";
import { connectPictures, eraseUnused, hasUnsavedPictures, takeAttached, urlOf } from "./pictures.js";
import { ask } from "./reply.js";
import { allChats, hasUnsaved, load, newChat, save, whenAnotherTabChanges } from "./store.js";
import { editorView, questionView, replyView, showReply } from "./turns.js";

const SAVE_EVERY_MS = 1000; // while a reply is written
const [log, prompt, picker] = ["messages", "prompt", "model"].map(byId);

let chat;
let replying = null; // the AbortController of the reply under way
let hasChosen = false; // until then the picker follows the loaded model, and causes no swap
let addsSystem = false; // the server does, to a chat with none
let isBlind = false; // the loaded model is

export function offerModels(cluster) {
  const [aliases, loaded] = [cluster.preset_aliases, cluster.model_alias];
  const chosen = hasChosen && aliases.includes(picker.value) ? picker.value : null;
  hasChosen = chosen !== null;
  picker.hidden = aliases.length < 2;
  update(picker, element("select", "", ...aliases.map((alias) => new Option(alias, alias))));
  const wanted = chosen ?? (aliases.includes(loaded) ? loaded : aliases[0]);
  if (picker.value !== wanted) picker.value = wanted;
  picker.dataset.loaded = loaded;
  addsSystem = cluster.adds_system;
  isBlind = cluster.vision === false;
  showSystem();
}

// Keep the end in view, unless the reader has scrolled away from it.
function following(change, height = log.clientHeight) {
  const atTheEnd = log.scrollHeight - log.scrollTop - height < 40;
  change();
  if (atTheEnd) log.scrollTop = log.scrollHeight;
}

// A notice above takes room from the log, which is not the reader scrolling away.
let logHeight = 0;
new ResizeObserver(() => following(() => (logHeight = log.clientHeight), logHeight)).observe(log);

const systemView = element("div", "message system");

function showSystem() {
  const text = chat.settings.system ?? (addsSystem ? "The server adds a system prompt of its own." : "");
  systemView.hidden = !text;
  if (systemView.textContent !== text) systemView.textContent = text;
}

function viewOf(turn, index) {
  const view = turn.role === "user" ? questionView(turn) : replyView();
  if (turn.role !== "user") showReply(view, turn, "still", index === chat.turns.length - 1);
  view.dataset.index = index;
  return view;
}

function show() {
  showSystem();
  log.replaceChildren(systemView, ...chat.turns.map(viewOf));
  log.scrollTop = log.scrollHeight;
}

function keep(kept = chat) {
  kept.changed = Date.now();
  if (kept.turns.length || Object.keys(kept.settings).length) save(kept);
  byId("unsaved").hidden = !hasUnsaved() && !hasUnsavedPictures();
}

function open(opened) {
  if (replying) keep();
  setReplying(null);
  chat = opened ?? newChat({ ...chat?.settings });
  history.replaceState(null, "", `#${chat.id}`);
  show();
}

// Send and Stop each have a place of their own, so the second click of a double one does nothing.
function setReplying(controller) {
  replying?.abort();
  replying = controller;
  byId("send").disabled = controller !== null;
  byId("stop").disabled = controller === null;
  log.classList.toggle("busy", controller !== null);
}

// A picture that the browser has lost is left out, and its turn shows that.
async function message({ role, content, pictures = [] }) {
  const urls = (await Promise.all(pictures.map(urlOf))).filter(Boolean);
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: urls.length ? [...parts, { type: "text", text: content }] : content };
}

async function request(turns) {
  const { system, ...sampling } = chat.settings;
  const said = await Promise.all(turns.filter((turn) => turn.content || turn.pictures).map(message));
  const messages = system ? [{ role: "system", content: system }, ...said] : said;
  const names = !picker.hidden && (hasChosen || !picker.dataset.loaded);
  return { messages, ...sampling, ...(names && { model: picker.value }) };
}

// Have the last turn written, which is a reply that is new or has broken off.
async function write() {
  const [own, turn, controller] = [chat, chat.turns.at(-1), new AbortController()];
  delete turn.error;
  setReplying(controller);
  keep();
  show();
  let savedAt = performance.now();
  const view = log.lastChild;
  showReply(view, turn, "writing");
  await ask(turn, request(chat.turns.slice(0, -1)), controller.signal, async (isWaiting) => {
    // Laying the whole reply out must leave the page time for clicks.
    const began = performance.now();
    following(() => showReply(view, turn, isWaiting ? "waiting" : "writing"));
    if (began > savedAt + SAVE_EVERY_MS && replying === controller) {
      savedAt = began;
      keep(own);
    }
    const took = performance.now() - began;
    if (took > 4) await new Promise((resume) => setTimeout(resume, took));
  });
  following(() => showReply(view, turn, "still", true));
  if (replying === controller) {
    setReplying(null);
    keep(own);
  }
}

// Answer afresh after the first `count` turns and these. Turns that go stay among the deleted chats.
function answerAfter(count, ...more) {
  if (chat.turns.slice(count).some((turn) => turn.role !== "user" && turn.content))
    save({ ...newChat(chat.settings, structuredClone(chat.turns)), deleted: true });
  const kept = [...chat.turns.slice(0, count), ...more];
  for (const turn of kept) delete turn.resume;
  chat.turns = [...kept, { role: "assistant", content: "", thought: "" }];
  write();
}

const ACTIONS = {
  continue: write,
  cancel: (index, view) => view.replaceWith(viewOf(chat.turns[index], index)),
  regenerate: (index) => answerAfter(index),
  edit(index, view) {
    const editor = editorView(chat.turns[index]);
    editor.dataset.index = index;
    view.replaceWith(editor);
    editor.firstChild.focus();
  },
  save(index, view) {
    const [{ role, pictures }, content] = [chat.turns[index], view.firstChild.value.trim()];
    if (!content && !pictures) return;
    if (role === "user") return answerAfter(index, { role, content, pictures });
    chat.turns[index] = { role, content, thought: "", model: "edited", ending: "stop" };
    keep();
    ACTIONS.cancel(index, view);
  },
};

log.addEventListener("click", ({ target, detail }) => {
  const [pressed, view] = [target.closest("button"), target.closest(".message")];
  const index = Number(view?.dataset.index);
  if (pressed?.value === "copy") copy(chat.turns[index].content, pressed);
  else if (pressed?.value === "copy-code") copy(pressed.parentNode.nextSibling.textContent, pressed);
  else if (pressed && !replying && detail < 2) ACTIONS[pressed.value](index, view);
});

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (replying) return;
  const pictures = await takeAttached();
  const content = prompt.value.trim();
  if ((content || pictures.length) && !replying) {
    prompt.value = "";
    answerAfter(chat.turns.length, { role: "user", content, ...(pictures.length && { pictures }) });
  }
});

connectPictures(() => {
  const isLoaded = picker.hidden || picker.value === picker.dataset.loaded;
  return isBlind && isLoaded ? "This model cannot see pictures." : "";
});

prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});

picker.addEventListener("change", () => (hasChosen = true));
byId("stop").addEventListener("click", () => replying?.abort());
byId("clear").addEventListener("click", () => {
  open(null);
  prompt.focus();
});
addEventListener("pagehide", () => replying && keep());

whenAnotherTabChanges((id) => {
  if (id === chat.id && !replying) open(load(id)?.deleted ? null : load(id));
});

connectDialogs({
  current: () => chat,
  open: (id) => (id && id === chat.id ? null : open(id && load(id))),
  setSettings(settings) {
    chat.settings = settings;
    keep();
    showSystem();
  },
});

eraseUnused(allChats());
const kept = allChats().filter((one) => !one.deleted);
const named = location.hash ? kept.find((one) => one.id === location.hash.slice(1)) : kept[0];
open(named ?? newChat({ ...kept[0]?.settings }));
