// Keeps in touch with the ring's head. While that is silent, it looks for a standby that serves.
// `news` fires "change" after each look, and "move" when another server has become the head.

import { call, hasKey } from "./api.js";

const EVERY_MS = 500;
const SEARCH_EVERY_MS = 200;
const PATIENCE_MS = 3000;

const origin = { name: "", url: "", pass: "" };
const known = new Map([["", origin]]); // every server that may be the head, by its URL
const searching = new Set();
let refusedKey = false; // then only /health is asked, so that the server's log stays quiet
let keysGiven = 0;
let wake = () => {};

export const news = new EventTarget();
// `contact` is "none" at first, and then "good", "locked" or "lost". `askedAt` is of the last look.
export const head = { server: origin, cluster: null, contact: "none", askedAt: 0, isNeeded: false };

const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

export function useNewKey() {
  refusedKey = false;
  keysGiven++;
  wake();
}

export const wasKeyRefused = () => refusedKey && hasKey();
export const hasStandby = () => known.size > 1;

async function look(server) {
  const [askedAt, signal] = [performance.now(), AbortSignal.timeout(PATIENCE_MS)];
  try {
    if (refusedKey && server === head.server) {
      await call(server, "health", signal).catch((error) => error.status || Promise.reject(error));
      return { askedAt, contact: "locked" };
    }
    const cluster = await (await call(server, "v1/cluster", signal)).json();
    return { askedAt, contact: "good", cluster };
  } catch (error) {
    return { askedAt, contact: error.status === 401 ? "locked" : "lost" };
  }
}

function take(server, seen) {
  const hasMoved = server !== head.server;
  Object.assign(head, { server }, seen);
  refusedKey = seen.contact === "locked";
  for (const standby of seen.cluster?.standbys ?? []) known.set(standby.url, standby);
  if (hasMoved) news.dispatchEvent(new Event("move"));
  news.dispatchEvent(new Event("change"));
}

// Each server has a search of its own, since a frozen one takes long to tell.
async function search(url) {
  searching.add(url);
  while (head.contact === "lost" && head.server.url !== url) {
    const server = known.get(url);
    const seen = await look(server);
    const serves = seen.contact !== "lost" && seen.cluster?.state !== "standby";
    if (serves && head.contact === "lost") take(server, seen);
    else await pause(SEARCH_EVERY_MS);
  }
  searching.delete(url);
}

export async function follow() {
  for (;;) {
    if (!document.hidden || head.isNeeded) {
      const [server, keys] = [head.server, keysGiven];
      const seen = await look(server);
      if (server === head.server && keys === keysGiven) take(server, seen);
      if (head.contact === "lost") for (const url of known.keys()) searching.has(url) || search(url);
    }
    const ms = head.contact === "lost" ? SEARCH_EVERY_MS : EVERY_MS;
    await Promise.race([pause(ms), new Promise((resume) => (wake = resume))]);
  }
}

// Wait until a look that begins from now on finds a server that will answer. False if none does.
export function comesBack(signal, patienceMs) {
  const [since, over] = [performance.now(), new AbortController()];
  return new Promise((settle) => {
    const until = { signal: over.signal };
    const isBack = () =>
      head.askedAt > since &&
      head.contact !== "lost" &&
      !["standby", "closed"].includes(head.cluster?.state);
    news.addEventListener("change", () => isBack() && settle(true), until);
    signal.addEventListener("abort", () => settle(false), until);
    setTimeout(() => settle(false), patienceMs);
    wake();
  }).finally(() => over.abort());
}
