/** Draws any block, and the small ones that only arrange others. */

import { useState } from "preact/hooks";
import { touches, useView } from "../context.ts";
import type { Block, FailureBlock, FollowBlock } from "../page.ts";
import { Code } from "./code.tsx";
import { Graph } from "./graph.tsx";
import { Passes } from "./passes.tsx";
import { Plot } from "./plot.tsx";
import { Strip } from "./strip.tsx";
import { Table } from "./table.tsx";

const PANE_HEIGHT = 230;

export function Blocks({ blocks, height }: { blocks: Block[]; height?: number }) {
  return (
    <>
      {blocks.map((block, at) => <One key={`${at} ${block.type}`} block={block} height={height} />)}
    </>
  );
}

function One({ block, height }: { block: Block; height?: number }) {
  switch (block.type) {
    case "note":
      return <p class="etx-note" data-tone={block.tone}>{block.text}</p>;
    case "table":
      // Sorting and filters refer to columns by position.
      return <Table key={block.columns.map((column) => column.name).join()} block={block} />;
    case "code":
      return <Code block={block} maxHeight={height} />;
    case "plot":
      return <Plot title={block.title} figure={block.figure} />;
    case "strip":
      return <Strip block={block} />;
    case "passes":
      return <Passes block={block} />;
    case "graph":
      return <Graph />;
    case "failure":
      return <Failure block={block} />;
    case "follow":
      return <Follow block={block} height={height} />;
    case "folded":
      return <Fold summary={block.summary} blocks={block.blocks} height={height} />;
    case "panes":
      return (
        <div class="etx-panes">
          <Blocks blocks={block.blocks} height={PANE_HEIGHT} />
        </div>
      );
  }
}

export function Fold(
  { summary, blocks, height }: { summary: string; blocks: Block[]; height?: number },
) {
  const [open, setOpen] = useState(false);
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>{summary}</summary>
      {open && <Blocks blocks={blocks} height={height} />}
    </details>
  );
}

/** Shows the item that the selection is about. */
function Follow({ block, height }: { block: FollowBlock; height?: number }) {
  const { selection } = useView();
  const [keys, chosen] = selection.key?.split(":") ?? [];
  const item = (keys === block.keys ? block.items[Number(chosen)] : undefined) ??
    block.items.find(({ ops }) => ops[0] === selection.ops[0]) ??
    block.items.find(({ ops }) => touches(selection, ops));
  if (!item && selection.ops.length) {
    return (
      <p class="etx-note">
        The selection has no kernel of its own: it is a view, or was folded away.
      </p>
    );
  }
  return (
    <div>
      <Blocks blocks={(item ?? block.items[0]).blocks} height={height} />
    </div>
  );
}

function Failure({ block }: { block: FailureBlock }) {
  const { select } = useView();
  const [headline, ...rest] = block.message.split("\n");
  return (
    <div class="etx-failure" role="alert">
      <strong>{headline}</strong>
      {rest.length > 0 && <pre tabIndex={0}>{rest.join("\n")}</pre>}
      <dl>
        {block.facts.map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>
              {name === "op" && block.ops.length
                ? (
                  <button type="button" class="etx-link" onClick={() => select(block.ops)}>
                    {value}
                  </button>
                )
                : value}
            </dd>
          </div>
        ))}
      </dl>
    </div>
  );
}
