/** Draws any block, and the small ones that only arrange others. */

import { useState } from "preact/hooks";
import { useView } from "../context.ts";
import { Graph } from "../graph/graph.tsx";
import { withCode } from "../highlight.tsx";
import { useGradually } from "../hooks.ts";
import type { Block, ByStepBlock, ChoiceBlock, FailureBlock } from "../page.ts";
import type { Figure } from "../plotly.ts";
import { Apart, useSettings } from "../settings.tsx";
import { Tabs } from "../tabs.tsx";
import { Code } from "./code.tsx";
import { Follow } from "./follow.tsx";
import { Passes } from "./passes.tsx";
import { Plot } from "./plot.tsx";
import { Strip } from "./strip.tsx";
import { Table } from "./table.tsx";

const PANE_HEIGHT = 230;
// About a screenful. A program with many methods has a plot and a table for each.
const BLOCKS_AT_ONCE = 4;
const NESTING = ["follow", "folded", "panes"];

export function Blocks({ blocks, height }: { blocks: Block[]; height?: number }) {
  const drawn = useGradually(blocks.length, BLOCKS_AT_ONCE);
  return (
    <>
      {blocks.slice(0, drawn).map((block, at) => {
        const earlier = blocks.slice(0, at).filter((each) => each.type === block.type).length;
        return (
          <Apart key={`${at} ${block.type}`} name={earlier ? String(earlier + 1) : ""}>
            <Apart name={NESTING.includes(block.type) ? block.type : ""}>
              <One block={block} height={height} />
            </Apart>
          </Apart>
        );
      })}
    </>
  );
}

function One({ block, height }: { block: Block; height?: number }) {
  switch (block.type) {
    case "note":
      return <p class="etx-note" data-tone={block.tone}>{block.text}</p>;
    case "table":
      // Widths refer to columns by position.
      return <Table key={block.columns.map((column) => column.name).join()} block={block} />;
    case "code":
      return <Code block={block} maxHeight={height} />;
    case "plot":
      return <Plot title={block.title} figure={block.figure as Figure} />;
    case "strip":
      return <Strip block={block} />;
    case "passes":
      return <Passes block={block} />;
    case "graph":
      // What is open refers to groups by position.
      return <Graph key={block.foldings.map((each) => each.groups.length).join()} block={block} />;
    case "choice":
      return <Choice block={block} />;
    case "by_step":
      return <ByStep block={block} />;
    case "failure":
      return <Failure block={block} />;
    case "follow":
      return <Follow block={block} />;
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

function ByStep({ block }: { block: ByStepBlock }) {
  const { step } = useView();
  // A zoom or a chosen row of one step means nothing in another.
  return <Blocks key={step} blocks={block.blocks[step]} />;
}

function Choice({ block }: { block: ChoiceBlock }) {
  const [get, set] = useSettings();
  const tab = block.tabs.find((each) => each.name === get("view")) ?? block.tabs[0];
  return (
    <div class="etx-panel">
      {block.tabs.length > 1
        ? (
          <Tabs
            class="etx-choice"
            label={block.label}
            names={block.tabs.map((each) => each.name)}
            current={tab.name}
            onChoose={(view) => set({ view })}
          />
        )
        : <h4>{tab.name}</h4>}
      <Apart key={tab.name} name={tab.name}>
        <Blocks blocks={tab.blocks} />
      </Apart>
    </div>
  );
}

function Failure({ block }: { block: FailureBlock }) {
  const { select } = useView();
  const [headline, ...rest] = block.message.split("\n");
  return (
    <div class="etx-failure" role="alert">
      <strong>{withCode(headline)}</strong>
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
