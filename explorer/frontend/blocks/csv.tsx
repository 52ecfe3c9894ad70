/** A table's rows as CSV, to copy or to download. Numbers are written in full, in plain units. */

// @ts-types="@types/d3-dsv"
import { csvFormatRows } from "d3-dsv";
import { useState } from "preact/hooks";
import { useView } from "../context.ts";
import type { Cell, ColumnHeader, TableBlock } from "../page.ts";
import { useViewName } from "../settings.tsx";

const UNITS: Record<string, string> = { ms: " (ms)", bytes: " (bytes)", percent: " (share)" };
const FORMULA = /^\s*[=+\-@]|^[\t\r]/;
// A module can be called 0.10, 1e5 or true, of which a spreadsheet would make a value.
const VALUE = /^\d[\d\s.,:/e+%-]*$|^(true|false)$/i;
// Without this mark, Excel does not read the file as UTF-8.
const BYTE_ORDER_MARK = "\ufeff";

/** A spreadsheet takes what follows an apostrophe as text. */
function field(cell: Cell, kind: ColumnHeader["kind"]): string {
  if (typeof cell !== "string") return String(cell ?? "");
  return FORMULA.test(cell) || (kind !== "text" && VALUE.test(cell)) ? `'${cell}` : cell;
}

const csvOf = ({ columns, rows }: TableBlock, shown: number[]) =>
  csvFormatRows([
    columns.map(({ name, kind }) => field(name + (UNITS[kind] ?? ""), "text")),
    ...shown.map((row) =>
      columns.map(({ kind, exact }, at) => field(exact ? exact[row] : rows[row][at], kind))
    ),
  ]) + "\n";

/** Links that copy and download the rows that are `shown`, in their order. */
export function CsvLinks({ block, shown }: { block: TableBlock; shown: number[] }) {
  const [copied, setCopied] = useState<number[] | null>(null);
  const { page, step } = useView();
  const isTimed = block.columns.some(({ kind }) => kind === "ms") &&
    block.ops.some((e) => e.length);
  const name = [page.title, useViewName(), block.title, isTimed ? page.timedSteps[step] : ""];
  const copy = () =>
    navigator.clipboard.writeText(csvOf(block, shown)).then(() => setCopied(shown));
  const download = () => {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(
      new Blob([BYTE_ORDER_MARK, csvOf(block, shown)], { type: "text/csv" }),
    );
    link.download = `${name.join(" ").match(/[\p{L}\p{N}_]+/gu)!.join("-").toLowerCase()}.csv`;
    link.click();
    URL.revokeObjectURL(link.href);
  };
  return (
    <span class="etx-csv etx-faint">
      CSV:
      {navigator.clipboard && (
        <button type="button" class="etx-link" aria-label="CSV to the clipboard" onClick={copy}>
          {copied === shown ? "copied" : "copy"}
        </button>
      )}
      <button type="button" class="etx-link" aria-label="Download CSV" onClick={download}>
        download
      </button>
    </span>
  );
}
