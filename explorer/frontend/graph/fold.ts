/** Turns the ops into the boxes that are drawn, given which of Python's groups are open. */

import type { Folding, Op, Ops } from "../page.ts";

export interface Box {
  label: string;
  note: string;
  ops: Ops;
  /** The group that it stands for, or undefined for a single op. */
  group?: number;
}

export interface Folded {
  boxes: Box[];
  edges: [number, number][];
}

const HOPS = 2;
const MOST_SEEDS = 20;

/** The groups around an op, outermost first. */
export function groupsAround(folding: Folding, op: number): number[] {
  const found = [];
  for (let at = folding.parents[op] ?? -1; at >= 0; at = folding.groups[at][2]) found.unshift(at);
  return found;
}

function opBox(op: Op): Box {
  // From the first numbered block, as a group's name is.
  const [note] = op.module.match(/[^.]*(\.\d.*)?$/)!;
  return { label: op.op, note, ops: [] };
}

export function fold(ops: Op[], folding: Folding, open: number[]): Folded {
  const [isOpen, made] = [new Set(open), new Map<number, Box>()];
  // By an op's innermost group, the outermost one around it that is folded.
  const foldedAround = new Map<number | null, number | undefined>();
  return joined(ops, (op, id) => {
    const parent = folding.parents[id];
    if (!foldedAround.has(parent)) {
      foldedAround.set(parent, groupsAround(folding, id).find((each) => !isOpen.has(each)));
    }
    const group = foldedAround.get(parent);
    if (group === undefined) return opBox(op);
    const [label, note] = folding.groups[group];
    if (!made.has(group)) made.set(group, { label, note, ops: [], group });
    return made.get(group);
  });
}

export function neighbourhood(ops: Op[], selected: Ops): Folded {
  const found = new Set(selected.slice(0, MOST_SEEDS));
  for (let hop = 0; hop < HOPS; hop++) {
    const before = new Set(found);
    ops.forEach((op, id) => {
      if (before.has(id)) op.inputs.forEach((input) => found.add(input));
      else if (op.inputs.some((input) => before.has(input))) found.add(id);
    });
  }
  return joined(ops, (op, id) => found.has(id) ? opBox(op) : undefined);
}

function joined(ops: Op[], boxOf: (op: Op, id: number) => Box | undefined): Folded {
  const places = new Map<Box, number>();
  const placeOf = ops.map((op, id) => {
    const box = boxOf(op, id);
    if (!box) return -1;
    if (!places.has(box)) places.set(box, places.size);
    box.ops.push(id);
    return places.get(box)!;
  });
  const edges = new Map<number, [number, number]>();
  ops.forEach((op, id) => {
    for (const input of op.inputs) {
      const [from, to] = [placeOf[input], placeOf[id]];
      if (from !== to && from >= 0 && to >= 0) edges.set(from * places.size + to, [from, to]);
    }
  });
  return { boxes: [...places.keys()], edges: [...edges.values()] };
}
