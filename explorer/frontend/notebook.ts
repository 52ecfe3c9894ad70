/** The host in a notebook. `notebook/widget.py` says why the state is in widgets of its own. */

import { show } from "./app.tsx";
import { selectionOf, type View } from "./context.ts";
import { type Manager, redrawLost, type Snapshot, writeSnapshot } from "./outputs.ts";
import type { Ops, Page } from "./page.ts";
import { fromBase64, unpacked } from "./payload.ts";
import { type Place, START } from "./place.ts";
import { hasPlotly, providePlotly, whenPlotly } from "./plotly.ts";

interface Model {
  get(name: "selection"): Ops;
  get(name: "snapshot"): Snapshot;
  get(name: "page" | "script" | "tries" | "_channel_id" | "_plotly_id" | "_live_class"): string;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: () => void): void;
  off(event: string, listener: () => void): void;
  comm_live: boolean;
  widget_manager: Manager & { get_model(id: string): Promise<Model> };
}

// JupyterLab gives up on a widget up to 2 s after it has restored it, or later when it is busy.
const REDRAW_AFTER_MS = [500, 3000, 10_000];
const NO_KERNEL = "There is no kernel: run this cell again.";
const WHY_NO_TRIES: Record<string, string> = {
  waiting: "A run is under way.",
  stale: "This run is of another backend or scheme: press Run first.",
};

async function askForPlotly(model: Model, channel: Model) {
  const carrier = await model.widget_manager.get_model(model.get("_plotly_id"));
  const provide = () => providePlotly(fromBase64(carrier.get("script")));
  if (carrier.get("script")) return provide();
  carrier.on("change:script", provide);
  channel.send({ plotly: "" });
}

export function initialize({ model }: { model: Model }) {
  for (const ms of REDRAW_AFTER_MS) setTimeout(() => redrawLost(model.widget_manager), ms);
}

export async function render({ model, el }: { model: Model; el: HTMLElement }) {
  const channel = await model.widget_manager.get_model(model.get("_channel_id"));
  let page: Page | null = null;
  let place: Place = { ...START, selection: selectionOf(channel.get("selection")) };
  let tries: View["tries"];

  const plotly = () => {
    if (!hasPlotly()) askForPlotly(model, channel);
    return whenPlotly();
  };
  const draw = () => show(el, page && { page, place, go, plotly, tries });
  // Python knows nothing of the ops that only a comparison's earlier run has.
  const shared = () => place.selection.ops.filter((id) => !page || id < page.opCount);
  const go = (change: Partial<Place>) => {
    place = { ...place, ...change };
    draw();
    channel.set("selection", shared());
    channel.save_changes();
  };
  const listeners = {
    async "change:page"() {
      const packed = channel.get("page");
      const loaded = packed ? await unpacked(fromBase64(packed)).json() : null;
      if (packed !== channel.get("page")) return;
      page = loaded;
      draw();
      el.classList.add(model.get("_live_class"));
    },
    "change:selection"() {
      const ops = channel.get("selection");
      if (ops.join() === shared().join()) return;
      place = { ...place, selection: selectionOf(ops) };
      draw();
    },
    "change:tries comm_live_update"() {
      const state = channel.get("tries");
      const start = (fix: string) => channel.send({ fix });
      const whyNot = channel.comm_live ? WHY_NO_TRIES[state] : NO_KERNEL;
      tries = state === "none" ? undefined : { whyNot, start };
      draw();
    },
    "change:snapshot"() {
      writeSnapshot(channel.widget_manager, channel.get("snapshot"));
    },
  };
  for (const [event, listener] of Object.entries(listeners)) {
    channel.on(event, listener);
    listener();
  }
  return () => {
    for (const [event, listener] of Object.entries(listeners)) channel.off(event, listener);
    show(el, null);
  };
}
