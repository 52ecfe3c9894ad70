/** Loads plotly.js once for the whole page, however many explorers are on it. */

import { unpacked } from "./payload.ts";

/** What the page reads of a `PlotBlock`'s figure, which is a plain dictionary in Python. */
export type Figure = {
  data: Record<string, unknown>[];
  layout: Record<string, unknown> & { height: number };
};

export interface Plotly {
  react(element: HTMLElement, data: unknown, layout: unknown, config: unknown): Promise<unknown>;
  purge(element: HTMLElement): void;
}

interface Slot {
  ready: Promise<Plotly>;
  resolve(plotly: Plotly): void;
  claimed: boolean;
}

const shared = globalThis as { executorchExplorerPlotly?: Slot; Plotly?: Plotly };

function slot(): Slot {
  if (!shared.executorchExplorerPlotly) {
    const { promise, resolve } = Promise.withResolvers<Plotly>();
    shared.executorchExplorerPlotly = { ready: promise, resolve, claimed: false };
  }
  return shared.executorchExplorerPlotly;
}

export const hasPlotly = () => slot().claimed;
export const whenPlotly = () => slot().ready;

export async function providePlotly(gzipped: BufferSource): Promise<void> {
  if (hasPlotly()) return;
  slot().claimed = true;
  const source = new Blob([await unpacked(gzipped).blob()], { type: "text/javascript" });
  const script = document.createElement("script");
  const theirs = shared.Plotly;
  script.src = URL.createObjectURL(source);
  script.onload = () => {
    slot().resolve(shared.Plotly!);
    shared.Plotly = theirs ?? shared.Plotly;
    URL.revokeObjectURL(script.src);
  };
  document.head.append(script);
}
