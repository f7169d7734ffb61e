// The picture of the ring. It is drawn in the screen's pixels, so text keeps its size, and a
// label that has no room is left to the list.

import { count, delay, percent, rate, shape, size, update } from "./dom.js";
import { datatypeOf, groupOf, layersOf, look } from "./ranks.js";

const LINE = 15; // of text
const MARGIN = 14;
const LARGEST_NODE = 46;
const LABELLED_NODE = 33; // from this radius on, a node holds its figures
const LABEL_WIDTH = 70; // beside the ring
const SMALLEST_LABELLED_RING = 88;
const OUTSIDER_ROW = 46; // under the ring, for members that are not in it

const at = (radius, angle) => [radius * Math.sin(angle), -radius * Math.cos(angle)];
const isBelow = (angle) => Math.abs(angle - Math.PI) < 0.01;
const short = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

// Names of machines mostly differ at their ends.
function brief(name, room) {
  const most = Math.max(Math.floor(room), 1);
  if (name.length <= most) return name;
  return most < 5 ? name.slice(-most) : `${name.slice(0, most - 3)}…${name.slice(-2)}`;
}

function lines(y, texts) {
  const top = y - (LINE * (texts.length - 1)) / 2;
  return texts.map(([text, style], i) => shape("text", { y: top + LINE * i, class: style }, text));
}

// Text outside the ring, leaning away from it.
function label(radius, angle, texts) {
  const [x, y] = at(radius, angle);
  const side = isBelow(angle) ? "" : x < 0 ? "before" : "after";
  const lift = (-Math.cos(angle) * LINE * texts.length) / 2;
  return shape("g", { class: side, transform: `translate(${x} ${y})` }, ...lines(lift, texts));
}

function node(rank, [x, y], radius) {
  const { state, hue } = look(rank);
  const round = 2 * Math.PI * radius;
  const busy =
    rank.busy_share === null
      ? ""
      : percent(rank.busy_share) + (radius < LARGEST_NODE ? "" : " busy");
  const sign = state === "lost" ? "×" : rank.rank === null ? "…" : brief(rank.name, radius / 5);
  let texts = [[sign, "major"]];
  if (radius >= LABELLED_NODE) {
    const windows = layersOf(rank);
    const layers = windows.length > 1 ? count(windows.length, "lap") : String(windows[0] ?? "");
    texts = [
      [brief(rank.name, radius / 4.6), "major"],
      [layers, ""],
      [state === "silent" ? state : busy, "minor"],
    ];
  }
  const made = shape(
    "g",
    { class: `node ${state}`, transform: `translate(${x} ${y})` },
    shape("title", {}, `${rank.name}: memory ${size(rank.rss_bytes)}`),
    shape("circle", { class: "disc", r: radius }),
    shape("circle", { class: "dial", r: radius }),
    shape("circle", {
      class: "needle",
      r: radius,
      transform: "rotate(-90)",
      "stroke-dasharray": `${round * rank.busy_share} ${round}`,
    }),
    ...lines(
      0,
      texts.filter(([text]) => text),
    ),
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

function bond(radius, from, to) {
  const d = `M${at(radius, from)} A${radius} ${radius} 0 0 1 ${at(radius, to)}`;
  return shape("g", { class: "wire bond" }, shape("path", { class: "arc", d }));
}

function linkLabel(link, radius, angle) {
  const datatype = short(datatypeOf(link).replace(/:[^ ]*/g, ""), 12);
  const figures = [
    link.bytes_per_s === null ? "rate ?" : rate(link.bytes_per_s),
    link.delay_s === null ? "delay ?" : delay(link.delay_s),
  ];
  const texts = isBelow(angle) ? [figures.join(" · ")] : figures;
  return label(radius, angle, [[datatype, "major"], ...texts.map((text) => [text, "minor"])]);
}

function outsiders(members, width, y) {
  const step = Math.min(170, (width - 2 * MARGIN) / members.length);
  return members.flatMap((member, index) => {
    const x = step * (index - (members.length - 1) / 2);
    if (step < 150) return [node(member, [x, y], Math.min(14, step / 2.4))];
    const texts = [
      [brief(member.name, 14), "major"],
      [member.state, "minor"],
    ];
    const words = shape(
      "g",
      { class: "after", transform: `translate(${x - 34})` },
      ...lines(y, texts),
    );
    return [node(member, [x - 56, y], 14), words];
  });
}

// The largest ring whose nodes and labels stay inside, with room for an arrow between nodes.
function fit(ranks, across, down, hasLabels) {
  const step = (2 * Math.PI) / ranks;
  const share = 0.6 * Math.sin(Math.min(step, Math.PI / 2) / 2);
  const reach = Math.min(across, down);
  let radius = reach - Math.min(LARGEST_NODE, (reach * share) / (1 + share));
  const clearance = ranks > 5 ? 22 : 14;
  for (let angle = step / 2; hasLabels && angle < 2 * Math.PI; angle += step) {
    const [x, y] = at(1, angle).map(Math.abs);
    const height = ((isBelow(angle) ? 2 : 3) * LINE * (1 + y)) / 2;
    radius = Math.min(
      radius,
      (across - LABEL_WIDTH) / x - clearance,
      (down - height) / y - clearance,
    );
  }
  return { step, radius, clearance, nodeRadius: Math.min(LARGEST_NODE, share * radius) };
}

function title(cluster, y, room) {
  if (!cluster.layers) return lines(0, [["No model is loaded", "minor"]]);
  const alias = short(cluster.model_alias, Math.floor(room / 7.5));
  const layers = count(cluster.layers, "layer");
  return room < 100
    ? []
    : [...lines(y - 8, [[layers, "title"]]), ...lines(y + 11, [[alias, "minor"]])];
}

function circle(cluster, ring, across, down) {
  const [labelled, bare] = [true, false].map((has) => fit(ring.length, across, down, has).radius);
  const hasLabels = ring.length <= 8 && labelled >= Math.min(SMALLEST_LABELLED_RING, 0.85 * bare);
  const { step, radius, clearance, nodeRadius } = fit(ring.length, across, down, hasLabels);
  const gap = 2 * Math.asin((nodeRadius * 1.07 + 4) / (2 * radius));
  const parts = ring.flatMap((rank, index) => {
    const angle = index * step;
    // A group's link is drawn from its last member, and its members are joined with no arrow.
    const group = groupOf(rank, cluster);
    const isLast = rank === group.at(-1);
    const link = isLast && cluster.links.find((one) => one.source === group[0].rank);
    const ends = [radius, angle + gap, angle + step - gap];
    return [
      isLast && group.length < ring.length ? wire(link, ...ends) : bond(...ends),
      node(rank, at(radius, angle), nodeRadius),
      link && hasLabels ? linkLabel(link, radius + clearance, angle + step / 2) : shape("g", {}),
    ];
  });
  return [...parts, ...title(cluster, 0, 2 * (radius - nodeRadius) - 12)];
}

export function drawRing(svg, cluster) {
  const { width, height } = svg.getBoundingClientRect();
  const ring = cluster.ranks.filter((rank) => rank.rank !== null);
  const others = cluster.ranks.filter((rank) => rank.rank === null);
  const middle = (height - (others.length ? OUTSIDER_ROW : 0)) / 2;
  const parts =
    ring.length > 1
      ? circle(cluster, ring, width / 2 - MARGIN, middle - MARGIN)
      : [...ring.map((rank) => node(rank, [0, -26], LARGEST_NODE)), ...title(cluster, 54, width)];
  parts.push(...outsiders(others, width, middle + OUTSIDER_ROW / 2 - 8));
  const centred = shape("g", { transform: `translate(${width / 2} ${middle})` }, ...parts);
  update(svg, shape("svg", {}, centred));
}
