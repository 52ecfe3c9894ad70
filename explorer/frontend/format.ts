import type { Cell, ColumnHeader } from "./page.ts";

const whole = new Intl.NumberFormat("en-US");
const threeDigits = (value: number) => String(Number(value.toPrecision(3)));

export function duration(ms: number): string {
  if (ms >= 999.5) return `${(ms / 1000).toFixed(1)} s`;
  return ms >= 0.1 || ms === 0 ? `${threeDigits(ms)} ms` : `${threeDigits(ms * 1000)} µs`;
}

export function size(bytes: number): string {
  for (const [unit, scale] of [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]] as const) {
    if (bytes >= scale) return `${(bytes / scale).toFixed(1)} ${unit}`;
  }
  return `${bytes} B`;
}

export const count = (number: number, noun: string) =>
  `${whole.format(number)} ${noun}${number === 1 ? "" : "s"}`;

export const isNumeric = (column: ColumnHeader) =>
  ["int", "number", "bytes", "ms", "percent"].includes(column.kind);

export function cellText(value: Cell, kind: ColumnHeader["kind"]): string {
  if (typeof value !== "number") return value === null ? "" : String(value);
  if (kind === "bytes") return size(value);
  if (kind === "ms") return duration(value);
  if (kind === "percent") return value > 0 && value < 0.005 ? "<1%" : `${Math.round(value * 100)}%`;
  if (Number.isInteger(value)) return whole.format(value);
  return Math.abs(value) < 1e-3 ? value.toExponential(1) : threeDigits(value);
}
