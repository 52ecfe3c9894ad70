/** Column widths. Rows are drawn only while in view, so the browser cannot work these out. */

import { cellText, isNumeric } from "../format.ts";
import type { ColumnHeader } from "../page.ts";

// These match page.css.
const SANS = 'system-ui, -apple-system, "Segoe UI", Roboto, "Liberation Sans", sans-serif';
const MONO = 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace';
const PADDING = 21;
const WIDEST_UNWRAPPED = 190;
const PROSE = 500;
const TYPICAL: Record<string, string> = {
  ms: "0.888 ms",
  bytes: "888.8 MB",
  percent: "100%",
  number: "0.00888",
};

const ruler = document.createElement("canvas").getContext("2d")!;

function measured(text: string, font: string): number {
  ruler.font = font;
  return Math.ceil(ruler.measureText(text).width) + PADDING;
}

/** The least width in pixels, and the width it would like if that is more. */
export function widthOf(column: ColumnHeader): [number, number] {
  const words = column.name.length > 12 ? column.name.split(" ") : [column.name];
  const heading = Math.max(...words.map((word) => measured(`${word}↑`, `600 12px ${SANS}`)));
  const font = column.kind === "code" ? `12px ${MONO}` : `13px ${SANS}`;
  const samples = [cellText(column.longest, column.kind), TYPICAL[column.kind] ?? ""];
  const natural = Math.max(...samples.map((text) => measured(text, font))) +
    (column.kind === "backend" ? 15 : 0);
  if (isNumeric(column) || natural <= WIDEST_UNWRAPPED) return [Math.max(heading, natural), 0];
  return [Math.max(heading, natural > PROSE ? 180 : 135), Math.min(natural, 600)];
}

/** Prose takes all the room that there is. Other columns stop growing once their text fits. */
export function template(widths: [number, number][]): string {
  const unit = widths.some(([, wanted]) => wanted > PROSE) ? "fr" : "px";
  return widths
    .map(([least, wanted]) => wanted ? `minmax(${least}px, ${wanted}${unit})` : `${least}px`)
    .join(" ");
}
