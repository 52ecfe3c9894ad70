/** The drawn graph, with its mouse and its keys. It is one stop for Tab. */

import type { ComponentChildren } from "preact";
import { useMemo, useRef } from "preact/hooks";
import { Button } from "../buttons.tsx";
import { colourOf, timeOf, touches, useView } from "../context.ts";
import { count } from "../format.ts";
import { useWidth } from "../hooks.ts";
import { MOST_BOXES, useCamera, useLayout } from "./camera.ts";
import type { Box, Folded } from "./fold.ts";
import { BoxShape, EdgeShape } from "./shapes.tsx";

const STEPS: Record<string, number> = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };
const CLICK_WOBBLE = 5;
const KEYS = "Arrows select, Enter expands, Backspace folds. Drag to pan.";

interface Props {
  folded: Folded;
  byTime: boolean;
  tools: ComponentChildren;
  onOpen(boxes: Box[]): void;
  onFold(): void;
}

function whyEmpty({ boxes }: Folded): string {
  if (!boxes.length) return "Select an op to see its neighbourhood.";
  if (boxes.length <= MOST_BOXES) return "Laying out…";
  return `${count(boxes.length, "node")} are too many to draw. Fold some of them.`;
}

function Legend({ byTime }: { byTime: boolean }) {
  const { page } = useView();
  const places = useMemo(() => [...new Set(page.ops.map((op) => op.place))], [page]);
  return (
    <div class="etx-tools etx-legend">
      {byTime
        ? (
          <span>
            <i class="etx-dot etx-heat" />a stronger colour means slower
          </span>
        )
        : places.map((place) => (
          <span key={place}>
            <i class="etx-dot" style={{ background: colourOf(page, place) }} />
            {place ?? "not tagged"}
          </span>
        ))}
      <span class="etx-faint etx-count">{KEYS}</span>
    </div>
  );
}

export function Picture({ folded, byTime, tools, onOpen, onFold }: Props) {
  const view = useView();
  const { page, selection, select } = view;
  const svg = useRef<SVGSVGElement>(null);
  const dragged = useRef(0);
  const [drawn, layout] = useLayout(folded);
  const boxes = drawn?.boxes ?? [];
  const lead = boxes.findIndex((box) => box.ops.includes(selection.ops[0]));
  const current = lead >= 0 ? lead : boxes.findIndex((box) => touches(selection, box.ops));
  // A box that was clicked is in view, and must stay under the pointer for a second click.
  const clicked = useRef<Box | null>(null);
  const followed = useRef(selection);
  if (selection.ops !== clicked.current?.ops) followed.current = selection;
  const camera = useCamera(layout, useWidth(svg), layout?.centres[current], followed.current);
  const choose = (box: Box) => {
    clicked.current = box;
    select(box.ops);
  };
  const times = useMemo(() => {
    if (!byTime) return undefined;
    const slowest = Math.max(1e-9, ...boxes.map((box) => timeOf(view, box.ops)));
    return { total: timeOf(view, [...page.ops.keys()]), slowest };
  }, [drawn, view.step, byTime]);

  const onWheel = (event: WheelEvent) => {
    // A plain scroll belongs to the notebook, unless the graph has been clicked.
    if (!event.ctrlKey && !svg.current!.matches(":focus")) return;
    event.preventDefault();
    const { left, top } = svg.current!.getBoundingClientRect();
    camera.zoomBy(Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  };
  const onPointerMove = (event: PointerEvent) => {
    if (event.buttons !== 1) return;
    dragged.current += Math.hypot(event.movementX, event.movementY);
    camera.pan(event.movementX, event.movementY);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key in STEPS) {
      const next = boxes[current + STEPS[event.key]];
      if (next) select(next.ops);
    } else if (event.key === "Enter") onOpen(boxes.filter((box) => touches(selection, box.ops)));
    else if (event.key === "Backspace") onFold();
    else return;
    event.preventDefault();
  };

  return (
    <div>
      <div class="etx-tools">
        {tools}
        <span class="etx-count" />
        <Button label="Zoom in" onClick={() => camera.zoomBy(1.3)}>+</Button>
        <Button label="Zoom out" onClick={() => camera.zoomBy(1 / 1.3)}>−</Button>
        <Button onClick={camera.fit}>Fit</Button>
      </div>
      <svg
        class="etx-graph"
        ref={svg}
        height={camera.height}
        tabindex={0}
        aria-label={`The edge graph. ${KEYS}`}
        onWheel={onWheel}
        onKeyDown={onKeyDown}
        onPointerDown={() => dragged.current = 0}
        onPointerMove={onPointerMove}
      >
        {layout
          ? (
            <g transform={camera.transform}>
              {layout.paths.map((points, at) => <EdgeShape key={at} points={points} />)}
              {boxes.map((box, at) => (
                <BoxShape
                  key={box.group ?? `#${box.ops[0]}`}
                  box={box}
                  isCurrent={at === current}
                  centre={layout.centres[at]}
                  times={times}
                  onChoose={() => dragged.current < CLICK_WOBBLE && choose(box)}
                  onOpen={() => onOpen([box])}
                />
              ))}
            </g>
          )
          : <text x="50%" y="50%">{whyEmpty(folded)}</text>}
      </svg>
      <Legend byTime={byTime} />
    </div>
  );
}
