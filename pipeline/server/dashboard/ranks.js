// The list under the picture: every figure of each rank, and of its link to the next.

import { delay, element, percent, rate, size, update } from "./dom.js";

const HUES = [222, 172, 272, 200, 135, 312]; // neither red nor amber, which mean trouble
const SILENT_S = 2;
const hues = new Map(); // by a machine's name, so that it keeps its colour through a recovery

export function look(rank) {
  const isSilent = rank.state === "in_ring" && rank.silent_s > SILENT_S;
  if (!hues.has(rank.name)) hues.set(rank.name, HUES[hues.size % HUES.length]);
  return { state: isSilent ? "silent" : rank.state, hue: hues.get(rank.name) };
}

export function layersOf(rank) {
  return rank.layers.map(([first, end]) => (end - first > 1 ? `${first}–${end - 1}` : first));
}

export function datatypeOf(link) {
  const { datatype, prefill_datatype: prefill, decode_datatype: decode } = link;
  if (!decode) return datatype ?? "unknown";
  return prefill === decode ? decode : `${prefill} / ${decode}`;
}

const unbroken = (text) => text.replaceAll(" ", "\u00a0");

function meter(className, text, spans) {
  const bars = spans.map(([from, to]) => {
    const bar = element("i", "");
    bar.style.left = `${100 * from}%`;
    bar.style.width = `${100 * (to - from)}%`;
    return bar;
  });
  return element("div", className, text, element("div", "track", ...bars));
}

// The ranks that share this one's layers, itself included. The first leads.
export function groupOf(rank, cluster) {
  return cluster.ranks.filter((other) => other.group !== null && other.group === rank.group);
}

function noteOf(rank, state, cluster) {
  const link = cluster.links.find((one) => one.source === rank.rank);
  const group = groupOf(rank, cluster);
  if (state === "silent") return `No answer for ${Math.round(rank.silent_s)} s`;
  if (state === "awaited") return rank.reason || "It has not answered yet";
  if (!link && group.length > 1) return `In a group with ${group[0].name}`;
  if (!link) return rank.reason;
  const figures = [
    datatypeOf(link),
    `rate ${rate(link.bytes_per_s)}`,
    `delay ${delay(link.delay_s)}`,
    link.sent_bytes_per_s === 0 ? "idle" : `sending ${rate(link.sent_bytes_per_s)}`,
  ];
  const target = cluster.ranks.find((other) => other.rank === link.target);
  return `→ ${target.name}: ${figures.map(unbroken).join(" · ")}`;
}

function row(rank, cluster, mostMemory) {
  const { state, hue } = look(rank);
  const isStandby = cluster.standbys.some((standby) => standby.name === rank.name);
  const roles = [rank.rank === 0 && "head", isStandby && "standby", rank.rank === null && rank.state];
  const where = [...roles, rank.address, rank.device].filter(Boolean).join(" · ");
  const layers = layersOf(rank).join(", ");
  const held = rank.state === "in_ring" ? "layers" : "had";
  const windows = rank.layers.map((window) => window.map((edge) => edge / cluster.layers));
  const note = noteOf(rank, state, cluster);
  const memory = rank.rss_bytes === null ? "memory ?" : size(rank.rss_bytes);
  const busy = rank.busy_share === null ? "busy ?" : `${percent(rank.busy_share)} busy`;
  const made = element(
    "li",
    `rank ${state}`,
    element("div", "who", element("bdi", "name", rank.name), element("bdi", "address", where)),
    meter("layers", layers ? `${held} ${layers}` : "no layers", windows),
    ...(["lost", "awaited"].includes(state)
      ? []
      : [
          meter("memory", memory, [[0, rank.rss_bytes / mostMemory]]),
          meter("busy", busy, [[0, rank.busy_share ?? 0]]),
        ]),
    ...(note ? [element("div", "note", note)] : []),
  );
  made.style.setProperty("--hue", hue);
  return made;
}

export function listRanks(list, cluster) {
  const mostMemory = Math.max(1, ...cluster.ranks.map((rank) => rank.rss_bytes));
  const isLost = (rank) => Number(rank.state === "lost");
  const ranks = [...cluster.ranks].sort((one, other) => isLost(other) - isLost(one));
  update(list, element("ol", "", ...ranks.map((rank) => row(rank, cluster, mostMemory))));
}
