/** A code listing whose lines select ops, and follow the selection. */

import { useMemo, useRef, useState } from "preact/hooks";
import { Button } from "../buttons.tsx";
import { colourOf, touches, useView } from "../context.ts";
import { count } from "../format.ts";
import { highlighted } from "../highlight.tsx";
import { List } from "../list.tsx";
import type { CodeBlock } from "../page.ts";

const LINE_HEIGHT = 19;
const FEW_LINES = 8;
// What the dialog's margins and caption take.
const AROUND_THE_FILLED = 110;

export function Code({ block, maxHeight = 440 }: { block: CodeBlock; maxHeight?: number }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [filled, setFilled] = useState(false);
  const [copied, setCopied] = useState(false);
  const copy = () =>
    navigator.clipboard.writeText(`${block.lines.join("\n")}\n`).then(() => setCopied(true));
  const fill = () => {
    dialog.current!.showModal();
    setFilled(true);
  };
  const canFill = block.lines.length > FEW_LINES || (!!block.title && !block.copy);
  const title = <h4 title={block.title}>{block.title}</h4>;
  return (
    <div class="etx-code">
      {(canFill || block.copy) && (
        <div class="etx-caption">
          {title}
          {block.copy && navigator.clipboard && (
            <Button onClick={copy}>{copied ? "Copied" : "Copy"}</Button>
          )}
          {canFill && <button type="button" class="etx-link" onClick={fill}>Fill the page</button>}
        </div>
      )}
      <Lines block={block} maxHeight={maxHeight} />
      <dialog ref={dialog} onClose={() => setFilled(false)}>
        <div class="etx-caption">
          {filled && title}
          <Button onClick={() => dialog.current!.close()}>Close</Button>
        </div>
        {filled && <Lines block={block} maxHeight={innerHeight - AROUND_THE_FILLED} />}
      </dialog>
    </div>
  );
}

function Lines({ block, maxHeight }: { block: CodeBlock; maxHeight: number }) {
  const { page, selection, select } = useView();
  const { lines, ops, numbers, margin } = block;
  const [chosen, setChosen] = useState(-1);
  const linked = useMemo(() => Object.keys(ops).map(Number), [ops]);
  const callers = useMemo(() => new Set(block.callers), [block]);
  const longest = useMemo(() => lines.reduce((most, line) => Math.max(most, line.length), 0), [
    lines,
  ]);
  const reveal = useMemo(() => {
    if (!selection.ops.length) return linked[0] ?? -1;
    if (ops[chosen] === selection.ops) return chosen;
    const lead = linked.filter((line) => ops[line].includes(selection.ops[0]));
    return lead.find((line) => !callers.has(line)) ?? linked.find((line) =>
      touches(selection, ops[line])
    ) ?? -1;
  }, [selection, block]);

  const choose = (line: number | undefined) => {
    if (line === undefined || !ops[line]) return;
    setChosen(line);
    select(ops[line]);
  };
  const drawLine = (index: number) => {
    if (numbers?.[index] === null) {
      return (
        <div class="etx-line etx-file">
          <span>{lines[index]}</span>
        </div>
      );
    }
    const places = margin?.[index] ?? [];
    return (
      <div
        class={`etx-line${ops[index] ? " etx-linked" : ""}${
          callers.has(index) ? " etx-caller" : ""
        }`}
        role="option"
        aria-selected={touches(selection, ops[index])}
        onClick={() => choose(index)}
      >
        {margin && (
          <span
            class="etx-margin"
            title={places.map(([place, n]) => `${place && `${place}: `}${count(n, "op")}`).join(
              ", ",
            )}
          >
            {places.map(([place, n]) => (
              <b key={place} style={{ borderColor: colourOf(page, place) }}>{n}</b>
            ))}
          </span>
        )}
        <span class="etx-number">{numbers?.[index] ?? index + 1}</span>
        <span>{highlighted(lines[index], block.language)}</span>
      </div>
    );
  };
  return (
    <List
      label={block.title || "Code"}
      count={lines.length}
      rowHeight={LINE_HEIGHT}
      maxHeight={maxHeight}
      minWidth={`${longest + (margin ? 20 : 8)}ch`}
      reveal={reveal}
      revealKey={selection}
      onStep={linked.length ? (by) => choose(linked[linked.indexOf(reveal) + by]) : undefined}
      row={drawLine}
    />
  );
}
