/** Cuts a treemap down to what can be seen. Plotly lays out every cell and measures every label. */

import type { Figure } from "../plotly.ts";

type Trace = Figure["data"][0];
interface Tree {
  ids: string[];
  parents: string[];
  /** Each cell's amount, less its children's. Parents come before their children. */
  values: number[];
  marker: { colors: string[] };
  /** Each cell's colour when none of its children is drawn. */
  meta: { solid: string[] };
}

// In square pixels, for each frame around a cell: a box to click on, and two short lines of text.
const SMALLEST_CELL = 400;
const SMALLEST_LABEL = 1500;

/** The cells and the labels that fit in this area, when the cell `level` fills it. */
export function whatFits(trace: Trace, level: string | undefined, area: number): Trace {
  const { ids, parents, values, marker, meta } = trace as unknown as Tree;
  const places = new Map(ids.map((id, at) => [id, at]));
  const above = parents.map((id) => places.get(id) ?? -1);
  const totals = [...values];
  for (let at = ids.length - 1; at > 0; at--) totals[above[at]] += totals[at];

  const top = places.get(level!) ?? 0;
  const depths = new Map([[top, 0]]);
  const fits = (at: number, depth: number, least: number) =>
    area * totals[at] / totals[top] >= least * depth;
  const [own, frames] = [[...values], new Set<number>()];
  above.forEach((parent, at) => {
    const depth = (depths.get(parent) ?? NaN) + 1;
    if (!fits(at, depth, SMALLEST_CELL)) return void (own[parent] += totals[at]);
    depths.set(at, depth);
    frames.add(parent);
  });

  // The outer cells stay, since a click on the top one goes to its parent.
  const shown = [...depths.keys()];
  while (above[shown[0]] >= 0) shown.unshift(above[shown[0]]);
  const picked = (list: unknown) => shown.map((at) => (list as unknown[])[at]);
  const fitting = (texts: unknown) =>
    shown.map((at) => fits(at, depths.get(at)!, SMALLEST_LABEL) ? (texts as string[])[at] : "");
  const colors = shown.map((at) => (frames.has(at) ? marker.colors : meta.solid)[at]);
  return {
    ...trace,
    level,
    ids: picked(ids),
    parents: picked(parents),
    values: picked(own),
    hovertext: picked(trace.hovertext),
    customdata: picked(trace.customdata),
    labels: fitting(trace.labels),
    text: fitting(trace.text),
    marker: { ...marker, colors },
  };
}
