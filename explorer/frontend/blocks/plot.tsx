/** A plotly figure whose marks select ops, and follow the selection. */

import { useEffect, useRef, useState } from "preact/hooks";
import { Button } from "../buttons.tsx";
import { touches, useView, type View } from "../context.ts";
import { useIsNear, useKept, useWidth } from "../hooks.ts";
import type { Page } from "../page.ts";
import { readOps } from "../place.ts";
import type { Figure, Plotly } from "../plotly.ts";

interface Click {
  points: { customdata?: string }[];
  /** The cell of a treemap that would fill the plot. */
  nextLevel?: string;
}
type Canvas = HTMLDivElement & { on(event: string, listener: (click: Click) => unknown): void };

// In square pixels: two short lines of text.
const SMALLEST_LABEL = 1500;
const CONFIG = { displayModeBar: false, typesetMath: false };

let drawing: Promise<unknown> = Promise.resolve();

/** Draws once the earlier plots have, so a click waits for one at most. Returns a canceller. */
function inTurn(draw: () => void): () => void {
  let isWanted = true;
  drawing = drawing
    .then(() => isWanted && new Promise((done) => setTimeout(done)))
    .then(() => isWanted && draw())
    .catch(reportError);
  return () => isWanted = false;
}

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

function marked(figure: Figure, { page, selection }: View, element: HTMLElement) {
  const isSelected = (mark: string) => {
    if (!selection.ops.length && !selection.key) return false;
    const { ops, key } = readMark(mark, page);
    return key && selection.key ? key === selection.key : touches(selection, ops);
  };
  const hits = figure.data.map((trace) => ((trace.customdata ?? []) as string[]).map(isSelected));
  const any = hits.some((each) => each.includes(true));
  return figure.data.map((trace, at) => {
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

/** Plotly measures the label of every cell of a treemap, only to hide those that do not fit. */
function labelledWhereItFits(trace: Figure["data"][0], level: string | undefined, area: number) {
  const { ids, parents, values } = trace as { ids: string[]; parents: string[]; values: number[] };
  const totals = new Map(ids.map((id, at) => [id, values[at]]));
  // Parents come before their children.
  for (let at = ids.length - 1; at > 0; at--) {
    totals.set(parents[at], totals.get(parents[at])! + totals.get(ids[at])!);
  }
  const depths = new Map<string, number>();
  ids.forEach((id, at) => depths.set(id, (depths.get(parents[at]) ?? 0) + 1));
  const top = level ?? ids[0];
  const fits = (id: string) => {
    // Each frame around a cell takes a share of its room.
    const needed = SMALLEST_LABEL * (depths.get(id)! - depths.get(top)!);
    return area * totals.get(id)! / totals.get(top)! >= needed;
  };
  const fitting = (texts: unknown) =>
    (texts as string[]).map((text, at) => fits(ids[at]) ? text : "");
  return { ...trace, level, labels: fitting(trace.labels), text: fitting(trace.text) };
}

export function Plot({ title, figure }: { title: string; figure: Figure }) {
  const view = useView();
  const frame = useRef<HTMLDivElement>(null);
  const canvas = useRef<Canvas>(null);
  const latest = useRef(view);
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
      const data = marked(figure, view, element).map((trace: Figure["data"][0]) =>
        trace.type === "treemap" ? labelledWhereItFits(trace, level, area) : trace
      );
      plotly.react(element, data, themed(figure, element, width), CONFIG);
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
