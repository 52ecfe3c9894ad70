/** Which rows of a table are shown, and in what order. */

import { cellText } from "../format.ts";
import type { Cell, TableBlock } from "../page.ts";

export type Sort = { at: number; sign: number } | null;

const byName = new Intl.Collator("en", { numeric: true }).compare;
// A number stays with its unit, so that "2.4 MB" does not find 2.4 ms beside 9 MB.
const TERM = /\d\S* (?:[kmg]?b|[mµ]?s)(?!\S)|\S+/g;

/** Each distinct value's place in order, so that sorting many rows compares only numbers. */
function ranks(rows: Cell[][], at: number): Float64Array {
  const texts = [...valuesOf(rows, at)].filter((value) => typeof value === "string");
  const rank = new Map<Cell, number>(texts.sort(byName).map((text, place) => [text, place]));
  return Float64Array.from(
    rows,
    (row) => row[at] === null ? NaN : rank.get(row[at]) ?? Number(row[at]),
  );
}

export function sorted(rows: Cell[][], sort: Sort): number[] {
  const order = [...rows.keys()];
  if (!sort) return order;
  const keys = ranks(rows, sort.at).map((key) => isNaN(key) ? Infinity : key * sort.sign);
  return order.sort((a, b) => keys[a] === keys[b] ? 0 : keys[a] - keys[b]);
}

const plain = (text: string) => text.toLowerCase().replace(/(?<=\d),(?=\d{3})/g, "");

export const termsOf = (query: string) => plain(query).replace(/\s+/g, " ").match(TERM) ?? [];

/** Each row as it is shown. */
export const textsOf = ({ rows, columns }: TableBlock) =>
  rows.map((row) => plain(row.map((cell, at) => cellText(cell, columns[at].kind)).join("\t")));

/** The values of this row that a filter on column `at` matches. */
export const tagsOf = ({ rows, columns }: TableBlock, row: number, at: number): string[] =>
  columns[at].tags?.[row] ?? [String(rows[row][at] ?? "")];

/** The distinct values of a column. A list of every row's would take a frame to make. */
export function valuesOf(rows: Cell[][], at: number): Set<Cell> {
  const values = new Set<Cell>();
  for (let row = 0; row < rows.length; row++) {
    if (!row || rows[row][at] !== rows[row - 1][at]) values.add(rows[row][at]);
  }
  return values;
}

export function choicesOf(block: TableBlock, at: number): string[] {
  const { facet, tags } = block.columns[at];
  if (!facet) return [];
  const values = tags ? new Set<Cell>() : valuesOf(block.rows, at);
  tags?.forEach((own) => own.forEach((tag) => values.add(tag)));
  return [...new Set(Array.from(values, (value) => String(value ?? "")))].filter(Boolean);
}
