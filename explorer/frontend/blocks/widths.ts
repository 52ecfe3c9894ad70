/** Column widths. Rows are drawn only while in view, so the browser cannot work these out. */

import { cellText, isNumeric } from "../format.ts";
import type { Cell, CellKind, ColumnHeader } from "../page.ts";

// These match page.css.
const SANS = 'system-ui, -apple-system, "Segoe UI", Roboto, "Liberation Sans", sans-serif';
const MONO = 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace';
const PADDING = 18;
const DOT = 15;
const PROSE = 420;
const NARROWEST: Partial<Record<CellKind, number>> = { code: 240, path: 180, backend: 130 };
const NARROWEST_TEXT = 120;
const NARROWEST_PROSE = 200;
const TYPICAL: Partial<Record<CellKind, string>> = {
  ms: "0.888 ms",
  bytes: "888.8 MB",
  percent: "100%",
  number: "0.888",
};

export interface Need {
  least: number;
  /** The width at which no cell is shortened. */
  whole: number;
  key: boolean;
}

const ruler = document.createElement("canvas").getContext("2d")!;

function measured(text: string, font: string): number {
  ruler.font = font;
  return Math.ceil(ruler.measureText(text).width) + PADDING;
}

function fontOf(kind: CellKind): string {
  return kind === "code" ? `12px ${MONO}` : `${kind === "status" ? 600 : 400} 13px ${SANS}`;
}

export const fits = (text: string, kind: CellKind, width: number) =>
  measured(text, fontOf(kind)) <= width;

/** The cell with most characters need not be the widest, so the `first` cells are measured too. */
export function needOf(column: ColumnHeader, first: Cell[]): Need {
  const { kind, key } = column;
  const words = column.name.length > 12 ? column.name.split(" ") : [column.name];
  const heading = Math.max(...words.map((word) => measured(`${word} ↑`, `600 12px ${SANS}`)));
  const font = fontOf(kind);
  const texts = [column.longest, ...first].map((cell) => cellText(cell, kind).slice(0, 120));
  const cells = Math.max(...[...texts, TYPICAL[kind] ?? ""].map((text) => measured(text, font)));
  const whole = Math.max(heading, cells + (kind === "backend" ? DOT : 0));
  const isLong = whole > PROSE && kind !== "code";
  const narrowest = isLong ? NARROWEST_PROSE : NARROWEST[kind] ?? NARROWEST_TEXT;
  const least = isNumeric(column) ? whole : Math.max(heading, Math.min(whole, narrowest));
  return { least, whole, key };
}

const total = (widths: number[]) => widths.reduce((sum, width) => sum + width, 0);

/** Each column grows in proportion to its least width, until it is whole or the room is used. */
function grown(needs: Need[], room: number): number[] {
  const at = (scale: number) => needs.map(({ least, whole }) => Math.min(whole, least * scale));
  let [fits, overflows] = [1, 16];
  while (overflows - fits > 0.001) {
    const middle = (fits + overflows) / 2;
    if (total(at(middle)) <= room) fits = middle;
    else overflows = middle;
  }
  return at(fits).map(Math.floor);
}

/** If not all fit, the table scrolls. Columns up to the last key one are squeezed into view. */
export function widthsIn(needs: Need[], room: number): number[] {
  const widths = grown(needs, room);
  const lead = needs.findLastIndex((need) => need.key) + 1;
  const excess = total(widths.slice(0, lead)) - room;
  if (excess <= 0) return widths;
  const canGive = needs.map((need, at) => at < lead && need.least < need.whole ? need.least : 0);
  const share = Math.min(0.5, excess / (total(canGive) || 1));
  return widths.map((width, at) => Math.floor(width - canGive[at] * share));
}
