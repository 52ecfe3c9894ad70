/** The diff of a graph across one pass, unified or side by side. */

import { diffWordsWithSpace } from "diff";
import { useMemo } from "preact/hooks";
import { touches, useView } from "../context.ts";
import { List } from "../list.tsx";
import type { DiffRow } from "../page.ts";

function side(row: DiffRow, which: "-" | "+") {
  const [sign, text, , after] = row;
  if (sign !== "=" && sign !== "~" && sign !== which) return <div class="etx-side" />;
  const words = sign !== "~" ? text : diffWordsWithSpace(text, after!)
    .filter((part) => which === "-" ? !part.added : !part.removed)
    .map((part, at) =>
      part.added || part.removed ? <mark key={at}>{part.value}</mark> : part.value
    );
  return <div class="etx-side" data-sign={sign === "=" ? " " : which}>{words}</div>;
}

export function Diff({ rows, split }: { rows: DiffRow[]; split: boolean }) {
  const { selection, select } = useView();
  const reveal = useMemo(() => rows.findIndex((row) => touches(selection, row[2])), [
    rows,
    selection,
  ]);
  const draw = (index: number) => {
    const row = rows[index];
    const [sign, text, ops] = row;
    if (sign === "…") return <div class="etx-gap">{text}</div>;
    return (
      <div
        class={`etx-diff${split ? " etx-split" : ""}${ops.length ? " etx-linked" : ""}`}
        role="option"
        aria-selected={touches(selection, ops)}
        onClick={() => ops.length && select(ops)}
      >
        {(split || sign !== "+") && side(row, "-")}
        {(split || sign === "+" || sign === "~") && side(row, "+")}
      </div>
    );
  };
  return (
    <List
      label="Changes"
      wraps
      count={rows.length}
      rowHeight={38}
      maxHeight={400}
      reveal={reveal}
      row={draw}
    />
  );
}
