/** Folds the ops into the boxes that the graph view draws. */

import type { Op, Ops } from "../page.ts";

export type Mode = "module" | "partition" | "neighbourhood";

export interface Box {
  key: string;
  label: string;
  ops: Ops;
  /** It stands for a group, which can be expanded. */
  folded: boolean;
}

export interface Folded {
  boxes: Box[];
  edges: [number, number][];
}

const HOPS = 2;
const MOST_SEEDS = 20;

/** The groups around each op, outermost first. */
export function groupings(ops: Op[], mode: Mode): string[][] {
  let cpuRun = 0;
  return ops.map((op, id) => {
    if (mode === "neighbourhood") return [];
    if (mode === "module") {
      const parts = op.module ? op.module.split(".") : [];
      return parts.map((_, depth) => parts.slice(0, depth + 1).join("."));
    }
    if (!op.partition && (id === 0 || ops[id - 1].partition)) cpuRun++;
    return [op.partition ?? `CPU run ${cpuRun}`];
  });
}

/** A wrapper that holds most of the model says nothing while folded. */
export function dominant(groups: string[][]): Set<string> {
  const sizes = new Map<string, number>();
  for (const path of groups) for (const name of path) sizes.set(name, (sizes.get(name) ?? 0) + 1);
  const large = [...sizes].filter(([, size]) => size > groups.length / 2);
  return new Set(large.map(([name]) => name));
}

export function neighbourhood(ops: Op[], selected: Ops): Set<number> {
  const found = new Set(selected.slice(0, MOST_SEEDS));
  for (let hop = 0; hop < HOPS; hop++) {
    const before = new Set(found);
    ops.forEach((op, id) => {
      if (before.has(id)) op.inputs.forEach((input) => found.add(input));
      else if (op.inputs.some((input) => before.has(input))) found.add(id);
    });
  }
  return found;
}

export function fold(
  ops: Op[],
  groups: string[][],
  expanded: Set<string>,
  only?: Set<number>,
): Folded {
  const places = new Map<string, number>();
  const boxes: Box[] = [];
  const boxOf = ops.map((op, id) => {
    if (only && !only.has(id)) return -1;
    const group = groups[id].find((name) => !expanded.has(name));
    const key = group ?? `#${id}`;
    if (!places.has(key)) {
      places.set(key, boxes.length);
      boxes.push({ key, label: group ?? op.op, ops: [], folded: !!group });
    }
    boxes[places.get(key)!].ops.push(id);
    return places.get(key)!;
  });
  const edges = new Map<number, [number, number]>();
  ops.forEach((op, id) => {
    for (const input of op.inputs) {
      const [from, to] = [boxOf[input], boxOf[id]];
      if (from !== to && from >= 0 && to >= 0) edges.set(from * boxes.length + to, [from, to]);
    }
  });
  return { boxes, edges: [...edges.values()] };
}
