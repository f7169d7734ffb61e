// The pictures in chats. A turn has their ids, and each is a data URL in the browser's database,
// since a few photos would fill the storage that the chats share.

import { button, byId, element } from "./dom.js";

const AS_IT_IS = { types: ["image/png", "image/jpeg", "image/webp"], bytes: 1 << 20 };
const LONGEST_SIDE = 2048; // of any other picture, since each request sends all of its chat's again
const UNUSED_MS = 86_400_000; // before one that no chat has goes. Another tab may be about to send it
const unsaved = new Map(); // what the browser would not store lasts until a reload

export const hasUnsavedPictures = () => unsaved.size > 0;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function table(mode) {
  if (!database) {
    const opening = indexedDB.open("pipeline-run", 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures");
    database = result(opening);
  }
  return (await database).transaction("pictures", mode).objectStore("pictures");
}

// Undefined for one that is gone.
export async function urlOf(id) {
  return unsaved.get(id) ?? table("readonly").then((all) => result(all.get(id))).catch(() => undefined);
}

async function store(url) {
  const id = `${Date.now()} ${Math.random().toString(36).slice(2, 10)}`;
  try {
    const { transaction } = (await table("readwrite")).put(url, id);
    await new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: resolve, onabort: reject }));
  } catch {
    unsaved.set(id, url);
  }
  return id;
}

export async function eraseUnused(chats) {
  const used = new Set(chats.flatMap((chat) => chat.turns.flatMap((turn) => turn.pictures ?? [])));
  try {
    const all = await table("readwrite");
    for (const id of await result(all.getAllKeys()))
      if (!used.has(id) && parseInt(id) < Date.now() - UNUSED_MS) all.delete(id);
  } catch {}
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file); // which is upright, and fails for what is no picture
  if (AS_IT_IS.types.includes(file.type) && file.size <= AS_IT_IS.bytes) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }));
    return reader.result;
  }
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(element("canvas", ""), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

export function pictureView(id) {
  const view = Object.assign(element("img", "picture"), { alt: "A picture" });
  urlOf(id).then((url) => Object.assign(view, url ? { src: url } : { alt: "This picture is no longer stored." }));
  return view;
}

// The pictures that wait for the next message.

let attached = [];
let reading = Promise.resolve();

function showAttached(problem = "") {
  const views = attached.map((id) => {
    const remove = button(id, "×");
    remove.setAttribute("aria-label", "Remove this picture");
    return element("span", "attachment", pictureView(id), remove);
  });
  byId("attached").replaceChildren(...views, ...(problem ? [element("span", "error", problem)] : []));
}

// `whyNot` gives a reason if the model takes no pictures.
export function connectPictures(whyNot) {
  function attach(files) {
    if (whyNot()) return showAttached(whyNot());
    reading = reading.then(async () => {
      let problem = "";
      for (const file of files) {
        try {
          const id = await store(await dataUrl(file));
          attached.push(id);
        } catch {
          problem = `${file.name} is not a picture that this browser can read.`;
        }
      }
      showAttached(problem);
    });
  }

  function take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    attach([...files]);
  }

  byId("attach").addEventListener("click", () => (whyNot() ? showAttached(whyNot()) : byId("files").click()));
  byId("files").addEventListener("change", (event) => {
    take(event, event.target);
    event.target.value = "";
  });
  // Office programs copy a picture of the text along with it.
  byId("prompt").addEventListener("paste", (event) => {
    if (!event.clipboardData.types.includes("text/rtf")) take(event, event.clipboardData);
  });
  byId("chat").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  byId("chat").addEventListener("drop", (event) => take(event, event.dataTransfer));
  byId("attached").addEventListener("click", ({ target }) => {
    attached = attached.filter((id) => id !== target.value);
    showAttached();
  });
}

// Their ids, once all have been read. None then waits.
export async function takeAttached() {
  await reading;
  const taken = attached;
  attached = [];
  showAttached();
  return taken;
}
