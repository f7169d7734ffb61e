// The header, which says how the ring is doing, and the parts that show what the head has said.

import { setKey } from "./api.js";
import { offerModels } from "./chat.js";
import { byId, setText, size } from "./dom.js";
import { follow, hasStandby, head, news, useNewKey, wasKeyRefused } from "./head.js";
import { listRanks, look } from "./ranks.js";
import { drawRing } from "./ring.js";

const namesOf = (ranks) => ranks.map((rank) => rank.name).join(", ");

function progressOf({ label, done, total, unit }) {
  if (!total) return `${label}…`;
  if (unit === "bytes") return `${label}: ${size(done)} of ${size(total)}`;
  return `${label}: ${done} of ${total} ${unit}`;
}

// The state, what the header says, and a notice that explains it.
function condition() {
  const { cluster, contact } = head;
  if (contact === "locked") return ["locked", "locked", ""];
  if (contact === "lost") {
    const next = hasStandby() ? "Waiting for a standby to take over." : "Check that its machine is on and connected.";
    return ["unreachable", "unreachable", `The server does not answer. ${next}`];
  }
  const [silent, lost] = ["silent", "lost"].map((state) => cluster.ranks.filter((rank) => look(rank).state === state));
  const under = [cluster.reason, ...cluster.progress.map(progressOf)].filter(Boolean).join("; ");
  if (cluster.state === "serving" && silent.length)
    return ["stalled", "stalled", `${namesOf(silent)} does not answer, so replies wait. If it stays silent, the others go on without it.`];
  if (cluster.state === "serving" && lost.length) return ["reduced", `serving without ${namesOf(lost)}`, under];
  if (cluster.state === "idle" && !cluster.preset_aliases.length && !cluster.model_path)
    return ["idle", "idle", "No model is loaded. If the server has none, whoever runs it can add one with pipeline-ctl pull."];
  return [cluster.state, cluster.state, cluster.state === "idle" ? "" : under];
}

function show() {
  const [[state, words, reason], { cluster, server }] = [condition(), head];
  const moved = server.url && state !== "unreachable" ? `${server.name} has taken over, and has this page at ${server.url}.` : "";
  const notice = [reason, moved].filter(Boolean).join(" ");
  const asksForKey = state === "locked" && byId("key-form").hidden;
  document.body.dataset.state = state;
  setText(byId("state"), words);
  setText(byId("reason"), notice);
  byId("reason").hidden = !notice;
  byId("key-form").hidden = state !== "locked";
  if (wasKeyRefused() && !byId("key-problem").textContent) setText(byId("key-problem"), "That key was refused.");
  if (asksForKey) byId("key").focus();
  if (head.contact !== "good") return;
  const inRing = cluster.ranks.filter((rank) => rank.state === "in_ring").length;
  setText(byId("alias"), cluster.model_alias);
  setText(byId("rank-count"), inRing < cluster.ranks.length ? `${inRing}/${cluster.ranks.length}` : inRing);
  setText(byId("running"), cluster.requests.running);
  setText(byId("waiting"), cluster.requests.waiting);
  setText(byId("recoveries"), cluster.recoveries);
  offerModels(cluster);
  listRanks(byId("ranks"), cluster);
  draw();
}

function draw() {
  if (head.cluster && byId("cluster").offsetParent) drawRing(byId("ring"), head.cluster);
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  const fits = /^[ -~]+$/.test(key); // a header can carry nothing else
  setText(byId("key-problem"), fits ? "" : "A key is plain ASCII.");
  if (fits) {
    setKey(key);
    byId("key").value = "";
    useNewKey();
  }
});

byId("tabs").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  document.body.dataset.tab = target.value;
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab === target);
});

new ResizeObserver(draw).observe(byId("cluster"));
news.addEventListener("change", show);
follow();
