/** The graph's block: how it is folded, coloured and searched. */

import { useMemo, useState } from "preact/hooks";
import { Button } from "../buttons.tsx";
import { touches, useView } from "../context.ts";
import { useKept } from "../hooks.ts";
import type { GraphBlock, Ops, Page } from "../page.ts";
import { useSettings } from "../settings.tsx";
import { type Box, fold, groupsAround, neighbourhood } from "./fold.ts";
import { Picture } from "./picture.tsx";

/** The ops that match, by any name that their boxes show. */
function found(page: Page, query: string): Ops {
  const words = query.toLowerCase().split(/[\s,…]+/);
  return [...page.ops.keys()].filter((id) => {
    const { module, op, origin, partition, place } = page.ops[id];
    const text = [module, op, origin, partition, place].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

export function Graph({ block }: { block: GraphBlock }) {
  const { page, selection, select } = useView();
  const [get, set] = useSettings();
  const [mode, byTime, query] = [get("fold") || block.foldings[0].name, !!get("heat"), get("find")];
  const [changed, setChanged] = useKept<number[] | null>(block, "open", null);
  const [missed, setMissed] = useState(false);
  const folding = block.foldings.find((each) => each.name === mode);
  const open = changed ?? folding?.opened ?? [];
  const folded = useMemo(
    () => folding ? fold(page.ops, folding, open) : neighbourhood(page.ops, selection.ops),
    [folding, changed, !folding && selection, page],
  );
  const isTimed = useMemo(() => page.ops.some((op) => op.times.some(Boolean)), [page]);

  const openGroups = (groups: number[]) => groups.length && setChanged([...open, ...groups]);
  const expand = (boxes: Box[]) => openGroups(boxes.flatMap((box) => box.group ?? []));
  const chosen = folded.boxes.filter((box) => touches(selection, box.ops));
  const around = folding ? groupsAround(folding, selection.ops[0]) : [];
  const firstFolded = around.findIndex((group) => !open.includes(group));
  const holder = (firstFolded < 0 ? around : around.slice(0, firstFolded)).at(-1);
  const foldHolder = () => holder !== undefined && setChanged(open.filter((at) => at !== holder));
  const search = () => {
    const ops = found(page, query);
    setMissed(!ops.length);
    if (!ops.length) return;
    select(ops);
    if (folding) openGroups(groupsAround(folding, ops[0]));
  };

  const prompt = block.foldings[0].name === "module" ? "Find an op or module" : "Find an op";
  const tools = (
    <>
      <select
        aria-label="Fold the graph"
        value={mode}
        onChange={(event) => {
          set({ fold: event.currentTarget.value });
          setChanged(null);
        }}
      >
        {block.foldings.map(({ name }) => <option key={name} value={name}>by {name}</option>)}
        <option value="neighbourhood">near the selection</option>
      </select>
      {isTimed && (
        <select
          aria-label="Colour the graph"
          value={byTime ? "time" : "backend"}
          onChange={(event) => set({ heat: event.currentTarget.value === "time" ? "on" : "" })}
        >
          <option value="backend">colour: backend</option>
          <option value="time">colour: time</option>
        </select>
      )}
      <input
        type="search"
        placeholder={prompt}
        aria-label={prompt}
        value={query}
        onInput={(event) => {
          set({ find: event.currentTarget.value });
          setMissed(false);
        }}
        onKeyDown={(event) => event.key === "Enter" && query.trim() && search()}
      />
      {missed && <span class="etx-note" data-tone="warning" role="status">No match</span>}
      <Button
        unable={chosen.every((box) => box.group === undefined)}
        onClick={() => expand(chosen)}
      >
        Expand
      </Button>
      <Button unable={holder === undefined} onClick={foldHolder}>Fold</Button>
      <Button unable={!changed} onClick={() => setChanged(null)}>Reset</Button>
    </>
  );
  return (
    <Picture
      folded={folded}
      byTime={byTime && isTimed}
      tools={tools}
      onOpen={expand}
      onFold={foldHolder}
    />
  );
}
