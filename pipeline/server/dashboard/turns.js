// How each turn of a chat looks. Its buttons only name their action, which chat.js carries out.

import { button, count, element, setText, update } from "./dom.js";
import { markdown } from "./markdown.js";
import { pictureView } from "./pictures.js";

function about(turn, state) {
  const { usage, timings } = turn;
  const [tokens, cached] = [usage?.completion_tokens, usage?.prompt_tokens_details?.cached_tokens];
  const rate = timings?.decode_tokens_per_s;
  const facts = [
    turn.model,
    tokens && count(tokens, "token"),
    rate && `${rate.toFixed(1)} tokens/s`,
    timings?.first_token_s && `first in ${timings.first_token_s.toFixed(2)} s`,
    cached && `${cached} cached`,
    turn.ending === "length" && "cut at the limit",
    state === "waiting" && "waiting for the server, to go on from here",
    state === "still" && !turn.ending && !turn.error && "stopped",
  ];
  return facts.filter(Boolean).join(" · ");
}

function actions(turn, isLast) {
  const mayContinue = isLast && turn.resume;
  return element(
    "div",
    "actions",
    ...(mayContinue ? [button("continue", "Continue")] : []),
    button("regenerate", turn.content ? "Regenerate" : "Try again"),
    ...(turn.content ? [button("edit", "Edit"), button("copy", "Copy")] : []),
  );
}

export function questionView(turn) {
  const pictures = turn.pictures ? [element("div", "pictures", ...turn.pictures.map(pictureView))] : [];
  const text = turn.content ? [element("div", "text", turn.content)] : [];
  return element("div", "message user", ...pictures, ...text, element("div", "actions", button("edit", "Edit")));
}

export function replyView() {
  const summary = element("summary", "", "Thinking, which is not sent back");
  const thinking = element("details", "thinking", summary, element("div", "text"));
  return element("div", "message assistant", thinking, markdown(""), element("div", "end"));
}

// `state` is "writing", "waiting" or "still". What is the same stays, and so does a selection.
export function showReply(view, turn, state, isLast) {
  const [thinking, content, end] = view.children;
  const phase = turn.content ? "answer" : turn.thought ? "thought" : "";
  if (phase !== (view.dataset.phase ?? "")) thinking.open = phase === "thought";
  view.dataset.phase = phase;
  view.setAttribute("aria-busy", state !== "still");
  thinking.hidden = !turn.thought;
  setText(thinking.lastChild, turn.thought);
  update(content, markdown(turn.content));
  const parts = [];
  if (turn.error) {
    const detail = turn.error.detail ? [element("div", "detail", turn.error.detail)] : [];
    parts.push(element("div", "error", turn.error.advice, ...detail));
  }
  if (state !== "writing") parts.push(element("div", "about", about(turn, state)));
  if (state === "still") parts.push(actions(turn, isLast));
  update(end, element("div", "", ...parts));
}

export function editorView(turn) {
  const box = Object.assign(element("textarea", ""), { value: turn.content, rows: 4 });
  box.setAttribute("aria-label", "The turn's text");
  const done = button("save", turn.role === "user" ? "Send" : "Save");
  return element("div", "message editor", box, element("div", "actions", button("cancel", "Cancel"), done));
}
