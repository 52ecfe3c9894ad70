/** The cells of a table. A long one hides its least informative part, but keeps all its text. */

import { colourOf, useView } from "../context.ts";
import { cellText, isNumeric } from "../format.ts";
import type { Cell, ColumnHeader } from "../page.ts";
import type { Parts } from "./names.ts";

// Kernels and nodes that are named alike differ in a number at the end.
const TELLING_END = /[_.]?\d{1,5}$|.{0,4}$/;
const NARROWEST = 40;
const KEY_STEP = 40;

interface BodyProps {
  value: Cell;
  column: ColumnHeader;
  shorten(text: string): Parts;
}

const drawn = (parts: Parts) =>
  parts.map(([text, instead], at) =>
    instead === undefined
      ? text
      : <span key={at} class="etx-cut" data-instead={instead}>{text}</span>
  );

function Shortened({ text, column, shorten }: Omit<BodyProps, "value"> & { text: string }) {
  const { page } = useView();
  if (column.kind === "path") return <bdi>{drawn(shorten(text))}</bdi>;
  if (column.kind === "code") {
    const parts = shorten(text);
    const [name] = parts.pop()!;
    const end = name.includes(" ") ? name.length : name.search(TELLING_END);
    return (
      <>
        {drawn(parts)}
        <span class="etx-middle">{name.slice(0, end)}</span>
        <span>{name.slice(end)}</span>
      </>
    );
  }
  return (
    <>
      {column.kind === "backend" && Object.hasOwn(page.colours, text) && (
        <i class="etx-dot" style={{ background: colourOf(page, text) }} />
      )}
      {text.replaceAll(" ×", "\u00a0×")}
    </>
  );
}

export function BodyCell({ value, column, shorten }: BodyProps) {
  const text = cellText(value, column.kind);
  return (
    <div
      role="gridcell"
      class={`etx-cell-${column.kind}${isNumeric(column) ? " etx-right" : ""}`}
      data-value={column.kind === "status" ? text : undefined}
      title={value === null ? undefined : String(value)}
    >
      <Shortened text={text} column={column} shorten={shorten} />
    </div>
  );
}

interface HeadProps {
  column: ColumnHeader;
  /** -1, 0 or 1. */
  sign: number;
  width: number;
  whole: number;
  onSort(): void;
  onResize(width: number): void;
}

export function HeadCell({ column, sign, width, whole, onSort, onResize }: HeadProps) {
  const resize = (next: number) => onResize(Math.max(NARROWEST, Math.round(next)));
  const onKeyDown = (event: KeyboardEvent) => {
    const by = { ArrowRight: KEY_STEP, ArrowLeft: -KEY_STEP }[event.key];
    if (!by || !event.shiftKey) return;
    event.preventDefault();
    resize(width + by);
  };
  return (
    <div
      role="columnheader"
      class={isNumeric(column) ? "etx-right" : ""}
      data-key={column.key || undefined}
      aria-sort={(["descending", "none", "ascending"] as const)[sign + 1]}
    >
      <button type="button" onClick={onSort} onKeyDown={onKeyDown}>{column.name}</button>
      <span
        class="etx-grip"
        title="Drag to resize, or double-click to fit. By keyboard: Shift and an arrow on the heading."
        onPointerDown={(event) => event.currentTarget.setPointerCapture(event.pointerId)}
        onPointerMove={(event) => {
          const grip = event.currentTarget;
          if (!grip.hasPointerCapture(event.pointerId)) return;
          resize(event.clientX - grip.parentElement!.getBoundingClientRect().left);
        }}
        onDblClick={() => resize(whole)}
      />
    </div>
  );
}
