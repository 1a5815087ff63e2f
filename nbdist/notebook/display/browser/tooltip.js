// What hovering on a call says. It is built from text nodes, so a user's text stays text.

import { duration, size } from "./units.js";

const MAX_VALUES = 8;

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function describe({ kinds, tick }, { lane, i }, members) {
  const kind = kinds[lane.kind[i]];
  const facts = [];
  const waited = Math.min(lane.ready[i], lane.resumed[i]) - lane.stood[i];
  const last = members.find((other) => other.lane.start[other.i] === lane.ready[i])?.lane;
  if (waited > 0) {
    const whom = last && !kind.failure ? ` for rank ${last.rank}` : "";
    facts.push(`rank ${lane.rank} waited ${duration(waited * tick)}${whom}`);
  } else if (members.length > 1 && !kind.failure) {
    facts.push(`rank ${lane.rank} ${last === lane ? "arrived last" : "did not have to wait"}`);
  }
  const seconds = Math.max(lane.end[i] - lane.ready[i], 1) * tick;
  if (kind.failure) facts.push(kind.failure);
  else if (!kind.bytes) facts.push(`took ${duration(seconds)}`);
  else facts.push(`${size(kind.bytes)} in ${duration(seconds)}, ${size(kind.bytes / seconds)}/s`);

  const values = members
    .map(({ lane, i }) => ({ rank: lane.rank, ...kinds[lane.kind[i]] }))
    .filter(({ before, after }) => before || after)
    .filter(({ rank }, index) => index < MAX_VALUES || rank === lane.rank)
    .map(({ rank, before, after }) => `rank ${rank}  ${before ?? ""} → ${after ?? ""}`);
  return [
    element("div", "", element("b", "", kind.name), " ", kind.arguments),
    element("div", "", kind.place, " ", element("span", "nbdist-code", kind.source)),
    ...facts.map((fact) => element("div", "", fact)),
    ...values.map((line) => element("div", "nbdist-code", line)),
  ];
}

export function describeMark({ name, rank, seconds }) {
  return [element("div", "", element("b", "", name)), element("div", "", `${duration(seconds)} on rank ${rank}`)];
}
