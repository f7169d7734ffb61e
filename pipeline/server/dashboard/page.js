// Asks for /v1/cluster twice a second while the page can be seen, and hands it to the parts.

import { call, hasKey, setKey } from "./api.js";
import { offerModels } from "./chat.js";
import { byId, setText } from "./dom.js";
import { listRanks } from "./ranks.js";
import { drawRing } from "./ring.js";

const EVERY_MS = 500;
const PATIENCE_MS = 5000;

let cluster = null;
let isRefused = false; // then nothing is asked until another key is given

function showState(state, reason) {
  document.body.dataset.state = state;
  setText(byId("state"), state);
  setText(byId("reason"), reason);
  byId("reason").hidden = !reason;
  byId("key-form").hidden = state !== "locked";
}

function show() {
  const lost = cluster.ranks.filter((rank) => rank.state === "lost").length;
  const inRing = cluster.ranks.filter((rank) => rank.state === "in_ring").length;
  showState(cluster.state, cluster.reason);
  if (lost && cluster.state === "serving") document.body.dataset.state = "reduced";
  setText(byId("alias"), cluster.model_alias);
  setText(
    byId("rank-count"),
    inRing < cluster.ranks.length ? `${inRing}/${cluster.ranks.length}` : inRing,
  );
  setText(byId("running"), cluster.requests.running);
  setText(byId("waiting"), cluster.requests.waiting);
  setText(byId("recoveries"), cluster.recoveries);
  offerModels(cluster.preset_aliases, cluster.model_alias);
  listRanks(byId("ranks"), cluster);
  drawRing(byId("ring"), cluster);
}

async function refresh() {
  try {
    cluster = await (await call("v1/cluster", AbortSignal.timeout(PATIENCE_MS))).json();
  } catch (error) {
    if (error.status !== 401) {
      return showState("unreachable", error.status ? error.message : "The server does not answer.");
    }
    isRefused = true;
    showState("locked", "");
    setText(byId("key-problem"), hasKey() ? "That key was refused." : "");
    return byId("key").focus();
  }
  show();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  const fits = /^[ -~]+$/.test(key); // a header can carry nothing else
  setText(byId("key-problem"), fits ? "" : "A key is plain ASCII.");
  if (fits) {
    setKey(key);
    byId("key").value = "";
    isRefused = false;
  }
});

new ResizeObserver(() => cluster && drawRing(byId("ring"), cluster)).observe(byId("cluster"));

(async function poll() {
  try {
    if (!document.hidden && !isRefused) await refresh();
  } finally {
    setTimeout(poll, EVERY_MS);
  }
})();
