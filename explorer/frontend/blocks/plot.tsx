/** A plotly figure whose marks select ops, and follow the selection. */

import { useEffect, useRef, useState } from "preact/hooks";
import { Button } from "../buttons.tsx";
import { touches, useView, type View } from "../context.ts";
import { inTurn, useIsNear, useKept, useWidth } from "../hooks.ts";
import type { Page } from "../page.ts";
import { readOps } from "../place.ts";
import type { Figure, Plotly } from "../plotly.ts";
import { whatFits } from "./treemap.ts";

interface Click {
  points: { customdata?: string }[];
  /** The cell of a treemap that would fill the plot. */
  nextLevel?: string;
}
type Canvas = HTMLDivElement & { on(event: string, listener: (click: Click) => unknown): void };

const CONFIG = { displayModeBar: false, typesetMath: false };

/** A mark's `customdata`, as `style.ids` writes it. */
function readMark(mark: string | undefined, page: Page) {
  const [ops, key] = (mark ?? "").split("@");
  return { ops: readOps(ops, page.opCount), key };
}

function themed(figure: Figure, element: HTMLElement, width: number) {
  const style = getComputedStyle(element);
  const line = style.getPropertyValue("--etx-line");
  const layout: Record<string, unknown> = structuredClone(figure.layout);
  for (const key of Object.keys(layout).filter((key) => /^[xy]axis/.test(key))) {
    Object.assign(layout[key] as object, { gridcolor: line, linecolor: line });
  }
  const font = { color: style.color, family: style.fontFamily, size: 12 };
  return {
    ...layout,
    width,
    font,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    uirevision: 1,
  };
}

/** For each trace, whether each of its marks is selected. */
function hitsIn(data: Figure["data"], { page, selection }: View): boolean[][] {
  const isSelected = (mark: string) => {
    if (!selection.ops.length && !selection.key) return false;
    const { ops, key } = readMark(mark, page);
    return key && selection.key ? key === selection.key : touches(selection, ops);
  };
  return data.map((trace) => ((trace.customdata ?? []) as string[]).map(isSelected));
}

function marked(data: Figure["data"], hits: boolean[][], element: HTMLElement) {
  const any = hits.some((each) => each.includes(true));
  return data.map((trace, at) => {
    if (trace.type === "treemap") return outlined(trace, hits[at], getComputedStyle(element));
    const points = [...hits[at].keys()].filter((point) => hits[at][point]);
    return {
      ...trace,
      selectedpoints: any && trace.customdata ? points : null,
      unselected: { marker: { opacity: 0.3 } },
    };
  });
}

/** A treemap has no selected points of its own. */
function outlined(trace: Figure["data"][0], hits: boolean[], style: CSSStyleDeclaration) {
  const line = {
    color: hits.map((hit) => hit ? style.color : style.getPropertyValue("--etx-paper")),
    width: hits.map((hit) => hit ? 2.5 : 0.5),
  };
  // The path bar is drawn with NaNs when the level changes without an animation.
  return { ...trace, marker: { ...trace.marker as object, line }, pathbar: { visible: false } };
}

export function Plot({ title, figure }: { title: string; figure: Figure }) {
  const view = useView();
  const frame = useRef<HTMLDivElement>(null);
  const canvas = useRef<Canvas>(null);
  const latest = useRef(view);
  const drawn = useRef<unknown[]>([]);
  const listening = useRef(false);
  const [plotly, setPlotly] = useState<Plotly | null>(null);
  const width = useWidth(frame);
  const isNear = useIsNear(frame);
  const [level, setLevel] = useKept<string | undefined>(figure, "level", undefined);
  const { ids = [], parents = [] } = (figure.data[0] ?? {}) as Record<string, string[]>;
  const outer = parents[ids.indexOf(level!)];
  latest.current = view;
  const choose = ({ points }: Click) => {
    const mark = points[0]?.customdata;
    const { ops, key } = readMark(mark, latest.current.page);
    if (mark !== undefined) latest.current.select(ops, key);
  };

  useEffect(() => {
    const element = canvas.current!;
    const loading = view.plotly();
    loading.then(setPlotly);
    return () => void loading.then((loaded) => loaded.purge(element));
  }, []);
  useEffect(() => {
    const element = canvas.current!;
    if (!plotly || !width || !isNear) return;
    return inTurn(() => {
      const area = width * figure.layout.height;
      const data = figure.data.map((trace) =>
        trace.type === "treemap" ? whatFits(trace, level, area) : trace
      );
      // A selection leaves most plots as they are, and plotly would draw each of them again.
      const hits = hitsIn(data, view);
      const now = [figure, width, view.dark, level, hits.join(";")];
      if (now.every((each, at) => each === drawn.current[at])) return;
      drawn.current = now;
      plotly.react(element, marked(data, hits, element), themed(figure, element, width), CONFIG);
      if (listening.current) return;
      listening.current = true;
      element.on("plotly_click", choose);
      element.on("plotly_treemapclick", (click) => {
        choose(click);
        setLevel(click.nextLevel);
        // Plotly's own zoom is an animation, which breaks when the selection redraws the plot.
        return false;
      });
    });
  }, [plotly, figure, width, isNear, view.dark, view.selection, level]);

  return (
    <div class="etx-plot" ref={frame} tabIndex={-1}>
      {title && <h4>{title}</h4>}
      {figure.data[0]?.type === "treemap" && (
        <div class="etx-tools">
          <Button unable={!outer} onClick={() => setLevel(outer)}>Zoom out</Button>
          <Button unable={!outer} onClick={() => setLevel(undefined)}>Show all</Button>
          <span class="etx-faint">Click a cell to select its ops and zoom in.</span>
        </div>
      )}
      {!plotly && <p class="etx-note">Loading plotly… If this stays, run the cell again.</p>}
      <div ref={canvas} style={{ height: `${figure.layout.height}px` }} />
    </div>
  );
}
