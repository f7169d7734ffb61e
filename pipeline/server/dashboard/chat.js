// The chat box. The conversation lives in this page, and is sent whole with each turn.

import { call, chunks } from "./api.js";
import { byId, count, element, update } from "./dom.js";

const [log, prompt, picker] = ["messages", "prompt", "model"].map(byId);
let history = [];
let turn = null; // the AbortController of the reply under way
let hasChosen = false; // until then the picker follows the loaded model, and causes no swap

export function offerModels(aliases, loaded) {
  picker.hidden = aliases.length < 2;
  update(picker, element("select", "", ...aliases.map((alias) => new Option(alias, alias))));
  if (!hasChosen && picker.value !== loaded) picker.value = loaded;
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

class Reply {
  text = new Text();
  thought = new Text();
  thinking = element(
    "details",
    "thinking",
    element("summary", "", "Thinking"),
    element("div", "", this.thought),
  );
  view = element("div", "message assistant", this.thinking, element("div", "content", this.text));
  began = performance.now();
  facts = {};

  constructor() {
    this.thinking.hidden = true;
    this.view.setAttribute("aria-busy", "true");
  }

  take(chunk) {
    const { content, reasoning_content: thought } = chunk.choices[0]?.delta ?? {};
    if (thought && !this.thought.length)
      Object.assign(this.thinking, { hidden: false, open: true });
    if (content && !this.text.length) this.thinking.open = false;
    this.thought.appendData(thought ?? "");
    this.text.appendData(content ?? "");
    if (content || thought) {
      this.facts.last = performance.now();
      this.facts.first ??= this.facts.last;
    }
    this.facts.model = chunk.model;
    this.facts.usage ??= chunk.usage;
    this.facts.ending ??= chunk.choices[0]?.finish_reason;
  }

  end(error, wasStopped) {
    const { model, usage, first, last, ending } = this.facts;
    const [tokens, cached] = [
      usage?.completion_tokens,
      usage?.prompt_tokens_details?.cached_tokens,
    ];
    const about = [
      model,
      tokens && count(tokens, "token"),
      tokens > 1 &&
        last > first &&
        `${((1000 * (tokens - 1)) / (last - first)).toFixed(1)} tokens/s`,
      first && `first in ${((first - this.began) / 1000).toFixed(2)} s`,
      cached && `${cached} cached`,
      ending === "length" && "cut at the limit",
      wasStopped && "stopped",
    ];
    this.view.setAttribute("aria-busy", "false");
    if (error) {
      const said = error.status ? error.message : "The connection to the server failed.";
      this.view.append(element("div", "error", said));
    }
    this.view.append(element("div", "about", about.filter(Boolean).join(" · ")));
  }
}

async function send(content) {
  const [reply, question, conversation] = [new Reply(), { role: "user", content }, history];
  const body = {
    messages: [...history, question],
    stream: true,
    stream_options: { include_usage: true },
    ...(hasChosen && !picker.hidden && { model: picker.value }),
  };
  const { signal } = setTurn(new AbortController());
  log.append(element("div", "message user", content), reply.view);
  log.scrollTop = log.scrollHeight;
  let failure = null;
  try {
    for await (const some of chunks(await call("v1/chat/completions", signal, body))) {
      // Following lays the whole reply out, which must leave the page time for clicks.
      const began = performance.now();
      following(() => some.forEach((chunk) => reply.take(chunk)));
      const took = performance.now() - began;
      if (took > 4) await new Promise((resume) => setTimeout(resume, took));
    }
  } catch (error) {
    failure = signal.aborted ? null : error;
  }
  following(() => reply.end(failure, signal.aborted));
  if (reply.text.length)
    conversation.push(question, { role: "assistant", content: reply.text.data });
  else if (failure && !prompt.value) prompt.value = content; // to be tried again
  setTurn(null);
}

function setTurn(controller) {
  turn = controller;
  byId("send").hidden = turn !== null;
  byId("stop").hidden = turn === null;
  return turn;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = prompt.value.trim();
  if (content && !turn) {
    prompt.value = "";
    send(content);
  }
});

prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("composer").requestSubmit();
  }
});

picker.addEventListener("change", () => (hasChosen = true));
byId("stop").addEventListener("click", () => turn?.abort());
byId("clear").addEventListener("click", () => {
  turn?.abort();
  history = [];
  log.replaceChildren();
  prompt.focus();
});
