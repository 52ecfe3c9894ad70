import { useMemo, useState } from "preact/hooks";
import { colourOf, touches, useView } from "../context.ts";
import { count } from "../format.ts";
import { highlighted } from "../highlight.tsx";
import { List } from "../list.tsx";
import type { CodeBlock } from "../page.ts";

export function Code({ block, maxHeight = 440 }: { block: CodeBlock; maxHeight?: number }) {
  const { page, selection, select } = useView();
  const { lines, ops, numbers, margin } = block;
  const [chosen, setChosen] = useState(-1);
  const [copied, setCopied] = useState(false);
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
    const fates = margin?.[index] ?? [];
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
            title={fates.map(([on, n]) => `${count(n, "op")}${on && ` on ${on}`}`).join(", ")}
          >
            {fates.map(([on, n]) => (
              <b key={on} style={{ borderColor: colourOf(page, on) }}>{n}</b>
            ))}
          </span>
        )}
        <span class="etx-number">{numbers?.[index] ?? index + 1}</span>
        <span>{highlighted(lines[index], block.language)}</span>
      </div>
    );
  };
  const copy = () =>
    navigator.clipboard.writeText(`${lines.join("\n")}\n`).then(() => setCopied(true));

  return (
    <div class="etx-code">
      {(block.title || block.copy) && (
        <div class="etx-caption">
          <h4 title={block.title}>{block.title}</h4>
          {block.copy && navigator.clipboard && (
            <button type="button" class="etx-button" onClick={copy}>
              {copied ? "Copied" : "Copy"}
            </button>
          )}
        </div>
      )}
      <List
        label={block.title || "Code"}
        count={lines.length}
        rowHeight={19}
        maxHeight={maxHeight}
        minWidth={`${longest + (margin ? 20 : 8)}ch`}
        reveal={reveal}
        revealKey={selection}
        onStep={linked.length ? (by) => choose(linked[linked.indexOf(reveal) + by]) : undefined}
        row={drawLine}
      />
    </div>
  );
}
