/** Numbers and table cells as text, written as `explorer/util/units.py` writes them. */

import type { Cell, CellKind, ColumnHeader } from "./page.ts";

const whole = new Intl.NumberFormat("en-US");
const threeDigits = (value: number) => String(Number(value.toPrecision(3)));

export function duration(ms: number): string {
  if (ms === 0) return "<1 µs";
  if (ms >= 999.5) return `${(ms / 1000).toFixed(1)} s`;
  return ms >= 0.1 ? `${threeDigits(ms)} ms` : `${threeDigits(ms * 1000)} µs`;
}

export function size(bytes: number): string {
  for (const [unit, scale] of [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]] as const) {
    if (Math.abs(bytes) >= scale) return `${(bytes / scale).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export const count = (number: number, noun: string) =>
  `${whole.format(number)} ${noun}${number === 1 ? "" : "s"}`;

export const isNumeric = (column: ColumnHeader) =>
  ["int", "number", "bytes", "ms", "percent"].includes(column.kind);

/** To three digits, as `units.number` writes it. */
function number(value: number): string {
  const rounded = Number(value.toPrecision(3));
  const scale = Math.abs(rounded);
  if (scale >= 1e9 || (scale > 0 && scale < 1e-3)) return rounded.toExponential().replace("+", "");
  return scale >= 1000 ? whole.format(rounded) : String(rounded);
}

export const percent = (share: number) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;

const WRITERS: Partial<Record<CellKind, (value: number) => string>> = {
  bytes: size,
  ms: duration,
  percent,
  int: whole.format,
};

export function cellText(value: Cell, kind: CellKind): string {
  if (typeof value !== "number") return value === null ? "" : String(value);
  return (WRITERS[kind] ?? number)(value);
}
