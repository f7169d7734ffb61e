// The picture of the ring. It is drawn in the screen's pixels, so text keeps its size, and a
// label that has no room is left to the list.

import { count, delay, percent, rate, shape, size, update } from "./dom.js";
import { datatypeOf, layersOf, look } from "./ranks.js";

const LINE = 15; // of text
const MARGIN = 14;
const LARGEST_NODE = 44;
const LABELLED_NODE = 33; // from this radius on, a node holds its figures
const LABEL_WIDTH = 118; // beside the ring
const OUTSIDER_ROW = 46; // under the ring, for members that are not in it

const at = (radius, angle) => [radius * Math.sin(angle), -radius * Math.cos(angle)];
const short = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function lines(y, texts) {
  const top = y - (LINE * (texts.length - 1)) / 2;
  return texts.map(([text, style], i) => shape("text", { y: top + LINE * i, class: style }, text));
}

// Text outside the ring, leaning away from it.
function label(radius, angle, texts) {
  const [x, y] = at(radius, angle);
  const side = Math.abs(x) < 1 ? "" : x < 0 ? "before" : "after";
  const lift = (-Math.cos(angle) * LINE * texts.length) / 2;
  return shape("g", { class: side, transform: `translate(${x} ${y})` }, ...lines(lift, texts));
}

function node(rank, [x, y], radius) {
  const { state, hue } = look(rank);
  const round = 2 * Math.PI * radius;
  const name = rank.rank ? `rank ${rank.rank}` : "head";
  const busy = rank.busy_share === null ? "" : `${percent(rank.busy_share)} busy`;
  let texts = [[String(rank.rank ?? (state === "lost" ? "×" : "…")), "major"]];
  if (radius >= LABELLED_NODE) {
    const windows = layersOf(rank);
    const layers = windows.length > 1 ? count(windows.length, "lap") : String(windows[0] ?? "");
    texts = [[name, "major"], [layers, ""], [state === "silent" ? state : busy, "minor"]];
  }
  const made = shape(
    "g",
    { class: `node ${state}`, transform: `translate(${x} ${y})` },
    shape("title", {}, `${rank.address || name}: memory ${size(rank.rss_bytes)}`),
    shape("circle", { class: "disc", r: radius }),
    shape("circle", { class: "dial", r: radius }),
    shape("circle", {
      class: "needle",
      r: radius,
      transform: "rotate(-90)",
      "stroke-dasharray": `${round * rank.busy_share} ${round}`,
    }),
    ...lines(0, texts.filter(([text]) => text)),
  );
  made.style.setProperty("--hue", hue);
  made.style.setProperty("--rim", `${Math.max(radius / 8, 2.5)}px`);
  return made;
}

function wire(link, radius, from, to) {
  const state = !link ? "down" : link.sent_bytes_per_s ? "active" : "";
  const [start, end] = [at(radius, from), at(radius, to)];
  return shape(
    "g",
    { class: `wire ${state}` },
    shape("path", { class: "arc", d: `M${start} A${radius} ${radius} 0 0 1 ${end}` }),
    shape("path", {
      d: "M-5 -4 L0 0 L-5 4",
      transform: `translate(${end}) rotate(${(to * 180) / Math.PI})`,
    }),
  );
}

function linkLabel(link, radius, angle, isRoomy) {
  const datatype = short(datatypeOf(link).replace(/:[^ ]*/g, ""), 16);
  const figures = [
    link.bytes_per_s === null ? "rate ?" : rate(link.bytes_per_s),
    link.delay_s === null ? "delay ?" : delay(link.delay_s),
  ];
  const texts = isRoomy ? figures : [figures.join(" · ")];
  return label(radius, angle, [[datatype, "major"], ...texts.map((text) => [text, "minor"])]);
}

function outsiders(members, width, y) {
  const step = Math.min(170, (width - 2 * MARGIN) / members.length);
  return members.flatMap((member, index) => {
    const x = step * (index - (members.length - 1) / 2);
    if (step < 150) return [node(member, [x, y], Math.min(14, step / 2.4))];
    const texts = [[member.state, "major"], [short(member.address, 18), "minor"]];
    const words = shape("g", { class: "after", transform: `translate(${x - 34})` }, ...lines(y, texts));
    return [node(member, [x - 56, y], 14), words];
  });
}

export function drawRing(svg, cluster) {
  const { width, height } = svg.getBoundingClientRect();
  const ring = cluster.ranks.filter((rank) => rank.rank !== null);
  const others = cluster.ranks.filter((rank) => rank.rank === null);
  const below = others.length ? OUTSIDER_ROW : 0;
  const step = (2 * Math.PI) / ring.length;
  const labelsLinks = ring.length > 1 && ring.length <= (width > 520 ? 8 : 3);

  // The largest ring whose nodes and labels stay inside, with room for an arrow between nodes.
  const reach = Math.min(width, height - below) / 2 - MARGIN;
  const share = 0.6 * Math.sin(Math.min(step, Math.PI) / 2);
  const nodeRadius = Math.min(LARGEST_NODE, (reach * share) / (1 + share));
  let radius = reach - nodeRadius;
  if (labelsLinks) {
    const across = width / 2 - (ring.length > 3 ? LABEL_WIDTH + MARGIN : 80);
    radius = Math.min(radius, across, reach - (ring.length % 2) * 2 * LINE);
  }

  const parts = [];
  const gap = 2 * Math.asin(Math.min((nodeRadius * 1.07 + 4) / (2 * radius), 1));
  for (const [index, rank] of ring.entries()) {
    const angle = index * step;
    const link = cluster.links.find((one) => one.source === rank.rank);
    if (ring.length === 1) {
      parts.push(node(rank, [0, -2 * LINE], LARGEST_NODE));
      continue;
    }
    parts.push(wire(link, radius, angle + gap, angle + step - gap));
    parts.push(node(rank, at(radius, angle), nodeRadius));
    if (link && labelsLinks) {
      const clear = ring.length > 5 ? nodeRadius * 0.6 : 10;
      parts.push(linkLabel(link, radius + clear, angle + step / 2, ring.length < 3 || (ring.length < 4 && width <= 520) || (ring.length === 3 && index !== 1)));
    }
  }
  const letters = Math.floor((radius - nodeRadius) / 5);
  const title = [
    [count(cluster.layers, "layer"), "title"],
    [short(cluster.model_alias, ring.length > 1 ? letters : 36), "minor"],
  ];
  parts.push(...lines(ring.length > 1 ? -2 : 3.4 * LINE - 2, title.slice(0, 1)));
  parts.push(...lines(ring.length > 1 ? 17 : 3.4 * LINE + 17, title.slice(1)));
  parts.push(...outsiders(others, width, (height + below) / 2 - OUTSIDER_ROW / 2 - 6));
  const centre = `translate(${width / 2} ${(height - below) / 2})`;
  update(svg, shape("svg", {}, shape("g", { transform: centre }, ...parts)));
}
