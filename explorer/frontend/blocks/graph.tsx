import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import workerSource from "../../static/layout_worker.js" with { type: "text" };
import { colourOf, touches, useView } from "../context.ts";
import { count } from "../format.ts";
import type { Layout, Request } from "../layout_worker.ts";
import type { Page } from "../page.ts";
import {
  type Box,
  dominant,
  fold,
  type Folded,
  groupings,
  type Mode,
  neighbourhood,
} from "./fold.ts";

const MOST_BOXES = 500;
const HEIGHT = 460;
const BOX_HEIGHT = 38;
const LONGEST_LABEL = 34;

const labelOf = ({ label }: Box) =>
  label.length > LONGEST_LABEL ? `…${label.slice(1 - LONGEST_LABEL)}` : label;
const widthOf = (box: Box) => Math.max(96, labelOf(box).length * 7 + 20);

function useLayout(folded: Folded): [Folded, Layout] | null {
  const [done, setDone] = useState<[Folded, Layout] | null>(null);
  useEffect(() => {
    if (!folded.boxes.length || folded.boxes.length > MOST_BOXES) return setDone(null);
    const url = URL.createObjectURL(new Blob([workerSource], { type: "text/javascript" }));
    const worker = new Worker(url);
    const request: Request = {
      sizes: folded.boxes.map((box) => [widthOf(box), BOX_HEIGHT]),
      edges: folded.edges,
    };
    worker.onmessage = ({ data }) => setDone([folded, data]);
    worker.postMessage(request);
    return () => {
      worker.terminate();
      URL.revokeObjectURL(url);
    };
  }, [folded]);
  return done;
}

function shares(page: Page, box: Box) {
  const places = Map.groupBy(box.ops, (op) => page.ops[op].place);
  let start = 0;
  return [...places].map(([place, ops]) => {
    const width = widthOf(box) * ops.length / box.ops.length;
    start += width;
    return (
      <rect key={place} x={start - width} width={width} height={4} fill={colourOf(page, place)} />
    );
  });
}

export function Graph() {
  const { page, selection, select } = useView();
  const [mode, setMode] = useState<Mode>("module");
  const [opened, setOpened] = useState<string[]>([]);
  const [query, setQuery] = useState("");
  const [camera, setCamera] = useState({ x: 0, y: 16, zoom: 1 });
  const svg = useRef<SVGSVGElement>(null);
  const groups = useMemo(() => groupings(page.ops, mode), [page, mode]);
  const folded = useMemo(() => {
    const expanded = new Set([...(mode === "module" ? dominant(groups) : []), ...opened]);
    const only = mode === "neighbourhood" ? neighbourhood(page.ops, selection.ops) : undefined;
    return fold(page.ops, groups, expanded, only);
  }, [groups, opened, mode === "neighbourhood" && selection]);
  const [drawn, layout] = useLayout(folded) ?? [];

  const fit = (least: number) => {
    if (!layout || !drawn) return;
    const width = svg.current!.clientWidth;
    const zoom = Math.max(
      least,
      Math.min(1, width / (layout.width + 32), HEIGHT / (layout.height + 32)),
    );
    const focus = layout.centres[drawn.boxes.findIndex((box) => touches(selection, box.ops))];
    const tall = layout.height * zoom > HEIGHT;
    const x = focus && layout.width * zoom > width ? focus.x : layout.width / 2;
    setCamera({
      zoom,
      x: width / 2 - x * zoom,
      y: focus && tall ? Math.min(16, HEIGHT / 2 - focus.y * zoom) : 16,
    });
  };
  useEffect(() => fit(0.8), [layout]);
  const zoomBy = (factor: number, x = svg.current!.clientWidth / 2, y = HEIGHT / 2) =>
    setCamera((now) => ({
      zoom: now.zoom * factor,
      x: x - (x - now.x) * factor,
      y: y - (y - now.y) * factor,
    }));
  const pan = (dx: number, dy: number) =>
    setCamera((now) => ({ ...now, x: now.x + dx, y: now.y + dy }));
  const expand = (keys: string[]) => setOpened([...opened, ...keys]);
  const search = () => {
    const text = query.trim().toLowerCase();
    const found = [...page.ops.keys()].filter((id) =>
      `${page.ops[id].module} ${page.ops[id].op}`.toLowerCase().includes(text)
    );
    if (!text) return;
    select(found);
    expand(groups[found[0]] ?? []);
  };
  const onWheel = (event: WheelEvent) => {
    // A plain scroll belongs to the notebook, unless the graph has been clicked.
    if (!event.ctrlKey && !svg.current!.matches(":focus-within")) return;
    event.preventDefault();
    const frame = svg.current!.getBoundingClientRect();
    zoomBy(Math.exp(-event.deltaY / 400), event.clientX - frame.left, event.clientY - frame.top);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const by = {
      ArrowUp: [0, 60],
      ArrowDown: [0, -60],
      ArrowLeft: [60, 0],
      ArrowRight: [-60, 0],
    }[event.key];
    if (!by) return;
    event.preventDefault();
    pan(by[0], by[1]);
  };
  const expandable = folded.boxes.filter((box) => box.folded && touches(selection, box.ops)).map((
    box,
  ) => box.key);
  const problem = !folded.boxes.length
    ? "Select an op to see its neighbourhood."
    : folded.boxes.length > MOST_BOXES
    ? `${
      count(folded.boxes.length, "node")
    } are too many to draw. Fold them, or look at a neighbourhood.`
    : !layout && "Laying out…";

  return (
    <div>
      <div class="etx-tools">
        <select
          aria-label="Fold the graph"
          value={mode}
          onChange={(event) => {
            setMode(event.currentTarget.value as Mode);
            setOpened([]);
          }}
        >
          <option value="module">folded by module</option>
          <option value="partition">folded by partition</option>
          <option value="neighbourhood">around the selection</option>
        </select>
        <input
          type="search"
          placeholder="Find an op or module"
          aria-label="Find an op or module"
          value={query}
          onInput={(event) => setQuery(event.currentTarget.value)}
          onKeyDown={(event) => event.key === "Enter" && search()}
        />
        <button
          type="button"
          class="etx-button"
          disabled={!expandable.length}
          onClick={() => expand(expandable)}
        >
          Expand
        </button>
        <button
          type="button"
          class="etx-button"
          disabled={!opened.length}
          onClick={() => setOpened([])}
        >
          Fold all
        </button>
        <button type="button" class="etx-button" aria-label="Zoom in" onClick={() => zoomBy(1.3)}>
          +
        </button>
        <button
          type="button"
          class="etx-button"
          aria-label="Zoom out"
          onClick={() => zoomBy(1 / 1.3)}
        >
          −
        </button>
        <button type="button" class="etx-button" onClick={() => fit(0)}>Fit</button>
        <span class="etx-faint etx-count">drag to pan, double-click to expand</span>
      </div>
      <svg
        class="etx-graph"
        ref={svg}
        height={HEIGHT}
        tabindex={0}
        aria-label="The edge graph"
        onWheel={onWheel}
        onKeyDown={onKeyDown}
        onPointerMove={(event) => event.buttons === 1 && pan(event.movementX, event.movementY)}
      >
        {problem && <text x="50%" y="50%">{problem}</text>}
        {drawn && layout && (
          <g transform={`translate(${camera.x} ${camera.y}) scale(${camera.zoom})`}>
            {layout.paths.map((points, at) => (
              <polyline
                key={at}
                points={points.map(({ x, y }) => `${x},${y}`).join(" ")}
              />
            ))}
            {drawn.boxes.map((box, at) => (
              <g
                key={box.key}
                class="etx-box"
                role="button"
                tabindex={0}
                aria-pressed={touches(selection, box.ops)}
                transform={`translate(${layout.centres[at].x - widthOf(box) / 2} ${
                  layout.centres[at].y - BOX_HEIGHT / 2
                })`}
                onClick={() => select(box.ops)}
                onKeyDown={(event) =>
                  event.key === "Enter" && select(box.ops)}
                onDblClick={() => box.folded && expand([box.key])}
              >
                <title>{box.label}</title>
                <rect class="etx-frame" width={widthOf(box)} height={BOX_HEIGHT} rx={3} />
                {shares(page, box)}
                <text x={widthOf(box) / 2} y={19}>{labelOf(box)}</text>
                <text class="etx-small" x={widthOf(box) / 2} y={32}>
                  {box.folded
                    ? `⊞ ${count(box.ops.length, "op")}`
                    : page.ops[box.ops[0]].partition ?? "CPU"}
                </text>
              </g>
            ))}
          </g>
        )}
      </svg>
    </div>
  );
}
