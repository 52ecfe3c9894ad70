/** How a box and an edge look. */

import { useMemo } from "preact/hooks";
import { colourOf, timeOf, touches, useView } from "../context.ts";
import { count, duration, percent } from "../format.ts";
import type { Point } from "../layout_worker.ts";
import type { Box } from "./fold.ts";

export const BOX_HEIGHT = 36;
const [LONGEST_LABEL, LONGEST_NOTE] = [36, 26];
const OPENER_WIDTH = 22;
// Room under the label for the op count, the backend, "not delegated", or a time and its share.
const TIME_CHARACTERS = 13;

/** The middle goes, since a name's start says what it is, and its end which one. */
function cut(text: string, most = LONGEST_LABEL): string {
  const head = Math.floor(most * 0.4);
  return text.length > most ? `${text.slice(0, head)}…${text.slice(head + 1 - most)}` : text;
}

export function widthOf({ label, note, group }: Box): number {
  const below = (note ? cut(note, LONGEST_NOTE).length + 3 : 0) + TIME_CHARACTERS;
  return Math.max(cut(label).length * 7.4, below * 5.9) + 14 +
    (group === undefined ? 0 : OPENER_WIDTH);
}

/** A band for each backend, as wide as its share of the ops. */
function Backends({ box }: { box: Box }) {
  const { page } = useView();
  const groups = useMemo(() => [...Map.groupBy(box.ops, (op) => page.ops[op].place)], [box]);
  let start = 0;
  return (
    <>
      {groups.map(([place, ops]) => {
        const width = widthOf(box) * ops.length / box.ops.length;
        start += width;
        return (
          <g key={place} fill={colourOf(page, place)}>
            <rect x={start - width} width={width} height={BOX_HEIGHT} opacity={0.16} />
            <rect x={start - width} width={width} height={4} />
          </g>
        );
      })}
    </>
  );
}

export interface Times {
  total: number;
  slowest: number;
}

interface Props {
  box: Box;
  centre: Point;
  isCurrent: boolean;
  /** If given, the box is coloured by its time. */
  times?: Times;
  onOpen(): void;
  onChoose(): void;
}

export function BoxShape({ box, centre, isCurrent, times, onOpen, onChoose }: Props) {
  const view = useView();
  const { page, selection } = view;
  const width = widthOf(box);
  const isGroup = box.group !== undefined;
  const middle = (width - (isGroup ? OPENER_WIDTH : 0)) / 2;
  const ms = times ? timeOf(view, box.ops) : 0;
  const size = isGroup ? count(box.ops.length, "op") : page.ops[box.ops[0]].place;
  const time = times && (ms ? `${duration(ms)}, ${percent(ms / times.total)}` : "not timed");
  return (
    <g
      class="etx-box"
      role="button"
      data-current={isCurrent || undefined}
      aria-pressed={touches(selection, box.ops)}
      transform={`translate(${centre.x - width / 2} ${centre.y - BOX_HEIGHT / 2})`}
      onClick={onChoose}
      onDblClick={onOpen}
    >
      <title>{box.label}</title>
      <rect class="etx-ground" width={width} height={BOX_HEIGHT} />
      {times
        ? <rect class="etx-heat" width={width} height={BOX_HEIGHT} opacity={ms / times.slowest} />
        : <Backends box={box} />}
      <rect class="etx-frame" width={width} height={BOX_HEIGHT} rx={2} />
      <text x={middle} y={18}>{cut(box.label)}</text>
      <text class="etx-small" x={middle} y={31}>
        {[cut(box.note, LONGEST_NOTE), time ?? size].filter(Boolean).join(" · ")}
      </text>
      {isGroup && (
        <g class="etx-opener" transform={`translate(${width - OPENER_WIDTH} 0)`} onClick={onOpen}>
          <title>Expand</title>
          <rect width={OPENER_WIDTH} height={BOX_HEIGHT} />
          <path d="M4 14h12v12h-12zM7 20h6M10 17v6" />
        </g>
      )}
    </g>
  );
}

export function EdgeShape({ points }: { points: Point[] }) {
  const [before, tip] = points.slice(-2);
  const degrees = Math.atan2(tip.y - before.y, tip.x - before.x) * 180 / Math.PI;
  return (
    <g class="etx-edge">
      <polyline points={points.map(({ x, y }) => `${x},${y}`).join(" ")} />
      <path d="M0 0l-7 3.5v-7z" transform={`translate(${tip.x} ${tip.y}) rotate(${degrees})`} />
    </g>
  );
}
