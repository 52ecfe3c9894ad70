/** The host in a notebook. `notebook/widget.py` says why the state is in widgets of its own. */

import { show } from "./app.tsx";
import { selectionOf, type View } from "./context.ts";
import type { Ops, Page } from "./page.ts";
import { fromBase64, unpacked } from "./payload.ts";
import type { Place } from "./place.ts";
import { hasPlotly, providePlotly, whenPlotly } from "./plotly.ts";

interface Model {
  get(name: "selection"): Ops;
  get(name: "page" | "script" | "tries" | "_channel_id" | "_plotly_id" | "_live_class"): string;
  set(name: string, value: unknown): void;
  save_changes(): void;
  send(message: unknown): void;
  on(event: string, listener: () => void): void;
  off(event: string, listener: () => void): void;
  widget_manager: { get_model(id: string): Promise<Model> };
}

async function askForPlotly(model: Model, channel: Model) {
  const carrier = await model.widget_manager.get_model(model.get("_plotly_id"));
  const provide = () => providePlotly(fromBase64(carrier.get("script")));
  if (carrier.get("script")) return provide();
  carrier.on("change:script", provide);
  channel.send({ plotly: "" });
}

export async function render({ model, el }: { model: Model; el: HTMLElement }) {
  const channel = await model.widget_manager.get_model(model.get("_channel_id"));
  let page: Page | null = null;
  let place: Place = { stage: null, tabs: {}, selection: selectionOf(channel.get("selection")) };
  let tries: View["tries"];

  const plotly = () => {
    if (!hasPlotly()) askForPlotly(model, channel);
    return whenPlotly();
  };
  const draw = () => show(el, page && { page, place, go, plotly, tries });
  const go = (change: Partial<Place>) => {
    place = { ...place, ...change };
    draw();
    channel.set("selection", place.selection.ops);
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
      if (ops.join() === place.selection.ops.join()) return;
      place = { ...place, selection: selectionOf(ops) };
      draw();
    },
    "change:tries"() {
      const state = channel.get("tries");
      const start = (fix: string) => channel.send({ fix });
      tries = state === "none" ? undefined : { busy: state === "waiting", start };
      draw();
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
