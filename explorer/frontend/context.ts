/** What every block can reach: the page, the one selection, and the host's theme and plotly. */

import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { Op, Ops, Page } from "./page.ts";
import type { Place } from "./place.ts";
import type { Plotly } from "./plotly.ts";

export interface Selection {
  ops: Ops;
  set: Set<number>;
  /** The row that was chosen, where two rows may stand for the same ops. */
  key?: string;
}

export interface View {
  page: Page;
  dark: boolean;
  selection: Selection;
  select(ops: Ops, key?: string): void;
  /** The position in `page.timedSteps` of the step whose times are shown. */
  step: number;
  go(change: Partial<Place>): void;
  plotly(): Promise<Plotly>;
  /** Lowers again with a fix. If absent, findings have no Try it button. */
  tries?: { whyNot?: string; start(fix: string): void };
}

export const ViewContext = createContext<View | null>(null);
export const useView = () => useContext(ViewContext)!;

export const selectionOf = (ops: Ops, key?: string): Selection => ({ ops, set: new Set(ops), key });
export const touches = (selection: Selection, ops: Ops | undefined) =>
  selection.set.size > 0 && !!ops && ops.some((op) => selection.set.has(op));
/** The item of the `FollowBlock` with these `keys` that the selection names. */
export function itemOf(selection: Selection, keys: string): number | undefined {
  const [named, item] = selection.key?.split(":") ?? [];
  return named === keys ? Number(item) : undefined;
}

export const colourOf = (page: Page, backend: string | null) =>
  backend && Object.hasOwn(page.colours, backend) ? page.colours[backend] : "#8d939c";

export const opAt = (page: Page, id: number): Op | undefined =>
  page.ops[id] ?? page.earlierOps[id - page.opCount];

export const timeOf = ({ page, step }: View, ops: Ops) =>
  ops.reduce((sum, op) => sum + (page.ops[op]?.times[step] ?? 0), 0);
