/** Shows the kernel or the layer that the selection is about, and steps through several. */

import { Arrows } from "../buttons.tsx";
import { itemOf, touches, useView } from "../context.ts";
import { count, duration } from "../format.ts";
import type { FollowBlock } from "../page.ts";
import { Blocks } from "./blocks.tsx";

const HEIGHT = 290;

export function Follow({ block }: { block: FollowBlock }) {
  const { selection, select } = useView();
  const { items } = block;
  const named = itemOf(selection, block.keys);
  const related = [...items.keys()].filter((at) =>
    at === named || touches(selection, items[at].ops)
  );
  if (!related.length && selection.ops.length) {
    return <p class="etx-note etx-follow">{block.unrelated}</p>;
  }
  const slower = (best: number, at: number) =>
    (items[at].ms ?? 0) > (items[best].ms ?? 0) ? at : best;
  const slowest = related.reduce(slower, related[0] ?? block.first);
  const shown = related.find((at) => at === named) ?? slowest;
  const { ms, blocks } = items[shown];
  const position = related.indexOf(shown);
  const which = `${position + 1} of ${count(related.length, block.keys)} for the selection`;
  return (
    <div class="etx-follow">
      <div class="etx-tools">
        <Arrows
          noun={block.keys}
          at={position}
          of={related.length}
          go={(next) => select(selection.ops, `${block.keys}:${related[next]}`)}
        />
        <span class="etx-faint">{related.length ? which : block.first_label}</span>
        {ms !== null && <b>{duration(ms)}</b>}
      </div>
      <Blocks key={shown} blocks={blocks} height={HEIGHT} />
    </div>
  );
}
