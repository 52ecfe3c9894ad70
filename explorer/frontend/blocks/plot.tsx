import { useEffect, useRef, useState } from "preact/hooks";
import { type Selection, touches, useView } from "../context.ts";
import type { Figure } from "../page.ts";
import type { Plotly } from "../plotly.ts";

type Canvas = HTMLDivElement & {
  on(event: string, listener: (data: { points: { customdata?: string }[] }) => void): void;
};

const CONFIG = { displayModeBar: false, typesetMath: false };
const opsOf = (mark: unknown) =>
  typeof mark === "string" && mark ? mark.split(",").map(Number) : [];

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

function marked(figure: Figure, selection: Selection) {
  const hits = figure.data.map((trace) =>
    ((trace.customdata ?? []) as string[]).flatMap((mark, at) =>
      touches(selection, opsOf(mark)) ? [at] : []
    )
  );
  const any = hits.some((each) => each.length);
  return figure.data.map((trace, at) => ({
    ...trace,
    selectedpoints: any && trace.customdata ? hits[at] : null,
    unselected: { marker: { opacity: 0.3 } },
  }));
}

export function Plot({ title, figure }: { title: string; figure: Figure }) {
  const view = useView();
  const canvas = useRef<Canvas>(null);
  const select = useRef(view.select);
  const listening = useRef(false);
  const [plotly, setPlotly] = useState<Plotly | null>(null);
  const [width, setWidth] = useState(0);
  select.current = view.select;

  useEffect(() => {
    const element = canvas.current!;
    const observer = new ResizeObserver(() => setWidth(element.parentElement?.clientWidth ?? 0));
    observer.observe(element.parentElement!);
    const loading = view.plotly();
    loading.then(setPlotly);
    return () => {
      observer.disconnect();
      loading.then((loaded) => loaded.purge(element));
    };
  }, []);
  useEffect(() => {
    const element = canvas.current!;
    if (!plotly || !width) return;
    // In a task of its own, so that a panel of many plots never holds the page for long.
    const timer = setTimeout(() => {
      plotly.react(element, marked(figure, view.selection), themed(figure, element, width), CONFIG);
      if (listening.current) return;
      listening.current = true;
      element.on("plotly_click", ({ points }) => {
        const ops = opsOf(points[0]?.customdata);
        if (ops.length) select.current(ops);
      });
    });
    return () => clearTimeout(timer);
  }, [plotly, figure, width, view.dark, view.selection]);

  return (
    <div class="etx-plot">
      {title && <h4>{title}</h4>}
      {!plotly && <p class="etx-note">Loading plotly…</p>}
      <div ref={canvas} style={{ height: `${figure.layout.height}px` }} />
    </div>
  );
}
