// Asks for a reply, and goes on with it at whichever server is the head if its stream breaks off.

import { call, chunks } from "./api.js";
import { comesBack, hasStandby, head, news } from "./head.js";

const PATIENCE_MS = 120_000; // for a head to be restarted or replaced
const MOST_FRUITLESS = 3; // tries in a row that bring no text
const OUTAGES = ["standby", "server_stopping", "unavailable"];

const ADVICE = {
  context_length_exceeded: "This chat is too long for the model. Start a new chat, or edit a turn to shorten it.",
  request_too_large: "This chat is too large for the server. Start a new chat, or edit a turn to shorten it.",
  invalid_api_key: "The server wants its API key. Enter it at the top of the page, and try again.",
  queue_full: "The server is busy with other people's chats. Try again in a moment.",
  memory_full: "The server is busy with other people's chats. Try again in a moment.",
  model_not_found: "The server does not have that model. Pick another one, or ask whoever runs the server to pull it.",
  model_load_failed: "The model could not be loaded. Pick another one, or show this to whoever runs the server.",
  ring_unavailable: "Too few of the machines are running. The list of machines shows which one to switch on.",
  cannot_resume: "This reply cannot go on as it began, since the server or the settings have changed. Regenerate it.",
  invalid_image: "A picture in this chat cannot be used. Pick a model that can see, or start a new chat.",
  invalid_value: "The server refused the request. Check this chat's settings.",
};

// The server's own words may name flags, which only its owner can change, so they come second.
function explained(error) {
  if (isOutage(error) && !(error.code in ADVICE))
    return { advice: "The server has gone. Check that its machine is on and connected, and try again." };
  const advice = ADVICE[error.code] ?? "The server failed. Try again, or show this to whoever runs it.";
  return { advice, detail: error.message };
}

const isOutage = (error) =>
  !error.status || OUTAGES.includes(error.code) || (error.code === "ring_unavailable" && hasStandby());

function take(turn, chunk) {
  const [choice] = chunk.choices;
  turn.model = chunk.model;
  if (chunk.usage) Object.assign(turn, { usage: chunk.usage, timings: chunk.timings });
  if (!choice) return;
  turn.thought += choice.delta.reasoning_content ?? "";
  turn.content += choice.delta.content ?? "";
  turn.ending ??= choice.finish_reason;
  turn.resume ??= { seed: chunk.seed, fingerprint: chunk.fingerprint, token_ids: [], chunks: 0 };
  turn.resume.token_ids.push(...(choice.token_ids ?? []));
  turn.resume.chunks++;
}

async function stream(turn, request, signal, changed) {
  const body = { ...(await request), stream: true, stream_options: { include_usage: true } };
  body.return_token_ids = true;
  if (turn.resume) {
    const { seed, ...resume } = turn.resume;
    Object.assign(body, { seed, resume, model: turn.model });
  }
  const [leg, over] = [new AbortController(), new AbortController()];
  news.addEventListener("move", () => leg.abort(), { signal: over.signal });
  signal.addEventListener("abort", () => leg.abort(), { signal: over.signal });
  try {
    for await (const some of chunks(await call(head.server, "v1/chat/completions", leg.signal, body))) {
      if (leg.signal.aborted) throw new Error("The stream was left.");
      some.forEach((chunk) => take(turn, chunk));
      await changed(false);
    }
  } finally {
    over.abort();
  }
}

// Fill `turn` in, once `request` has resolved.
// `changed` is told of each change, and whether the reply now waits for a server.
// The turn keeps its `resume` unless it has ended.
export async function ask(turn, request, signal, changed) {
  head.isNeeded = true;
  for (let fruitless = 1; !signal.aborted && !turn.ending; fruitless++) {
    const before = turn.resume?.chunks;
    try {
      await stream(turn, request, signal, changed);
      break;
    } catch (error) {
      if (signal.aborted || turn.ending) break;
      if (turn.resume?.chunks !== before) fruitless = 0;
      const mayReturn = isOutage(error) && fruitless < MOST_FRUITLESS;
      if (mayReturn) await changed(true);
      if (mayReturn && (await comesBack(signal, PATIENCE_MS))) continue;
      if (!signal.aborted) turn.error = explained(error);
      break;
    }
  }
  head.isNeeded = false;
  if (turn.ending) delete turn.resume;
}
