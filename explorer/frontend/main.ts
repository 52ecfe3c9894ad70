/** The two hosts: `export default` is anywidget's entry, and a report calls on load. */

import { show } from "./app.tsx";
import type { Ops, Page } from "./page.ts";
import { fromBase64, unpacked } from "./payload.ts";
import { hasPlotly, providePlotly, whenPlotly } from "./plotly.ts";

type Bytes = DataView<ArrayBuffer>;

interface Model {
  get(name: "_page" | "_plotly"): Bytes | null;
  get(name: "selection"): Ops;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: (message: unknown, buffers: Bytes[]) => void): void;
  off(event: string, listener: unknown): void;
}

function initialize({ model }: { model: Model }) {
  model.on("msg:custom", (_, buffers) => buffers?.[0] && providePlotly(buffers[0]));
  const pushed = model.get("_plotly");
  if (!pushed?.byteLength) return;
  providePlotly(pushed);
  // Cleared at once, so that it is never saved with the notebook.
  model.set("_plotly", null);
  model.save_changes();
}

async function render({ model, el }: { model: Model; el: HTMLElement }) {
  let page: Page | null = null;
  const onSelect = (ops: Ops) => {
    model.set("selection", ops);
    model.save_changes();
  };
  const plotly = () => {
    if (!hasPlotly()) model.send("plotly");
    return whenPlotly();
  };
  const draw = () => show(el, page && { page, selected: model.get("selection"), onSelect, plotly });
  const load = async () => {
    const packed = model.get("_page");
    const loaded = packed?.byteLength ? await unpacked(packed).json() : null;
    if (packed !== model.get("_page")) return;
    page = loaded;
    draw();
  };
  model.on("change:_page", load);
  model.on("change:selection", draw);
  await load();
  return () => {
    model.off("change:_page", load);
    model.off("change:selection", draw);
    show(el, null);
  };
}

async function report(element: HTMLElement) {
  const embedded = (id: string) => fromBase64(document.getElementById(id)!.textContent!);
  const page: Page = await unpacked(embedded("etx-page")).json();
  element.replaceChildren();
  show(element, { page, selected: [], onSelect: () => {}, plotly: whenPlotly });
  setTimeout(() => providePlotly(embedded("etx-plotly")));
}

const root = document.getElementById("etx-report");
if (root) report(root);

export default { initialize, render };
