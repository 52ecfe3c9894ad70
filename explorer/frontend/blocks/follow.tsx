/** Shows the kernel that the selection is about. An op may be spread over several. */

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
  const all = [...items.keys()];
  const related = all.filter((at) => at === named || touches(selection, items[at].ops));
  if (!related.length && selection.ops.length) {
    return (
      <p class="etx-note etx-follow">
        The selection has no kernel of its own: it is a view, or was folded away.
      </p>
    );
  }
  const slowest = (related.length ? related : all).reduce((best, at) =>
    (items[at].ms ?? 0) > (items[best].ms ?? 0) ? at : best
  );
  const shown = related.find((at) => at === named) ?? slowest;
  const { ms, blocks } = items[shown];
  const position = related.indexOf(shown);
  const unchosen = ms === null ? "The first kernel" : "The slowest kernel";
  const which = `${position + 1} of ${count(related.length, "kernel")} for the selection`;
  return (
    <div class="etx-follow">
      <div class="etx-tools">
        <Arrows
          noun="kernel"
          at={position}
          of={related.length}
          go={(next) => select(selection.ops, `${block.keys}:${related[next]}`)}
        />
        <span class="etx-faint">{related.length ? which : unchosen}</span>
        {ms !== null && <b>{duration(ms)}</b>}
      </div>
      <Blocks key={shown} blocks={blocks} height={HEIGHT} />
    </div>
  );
}
