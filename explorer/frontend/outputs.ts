/** Mends a cell's outputs after a reload of JupyterLab or Notebook 7. Elsewhere it does nothing. */

interface Output {
  data?: Record<string, unknown>;
}

interface Outputs {
  length: number;
  get(at: number): { toJSON(): Output };
  set(at: number, output: unknown): void;
}

/** The parts of JupyterLab's widget manager that are used here. */
export interface Manager {
  has_model(id: string): boolean;
  context?: { model: { cells?: Iterable<{ outputs?: Outputs }> } };
}

export interface Snapshot {
  mark?: string;
  data?: Record<string, string>;
}

const WIDGET = "application/vnd.jupyter.widget-view+json";
const MARK = /etx-live-\w+-snapshot/;

/** Each output that holds one of our static summaries. Its widget is the next output. */
function* snapshots(manager: Manager) {
  for (const { outputs } of manager.context?.model.cells ?? []) {
    for (let at = 0; outputs && at < outputs.length; at++) {
      const html = [outputs.get(at).toJSON().data?.["text/html"]].flat().join("");
      const mark = html.match(MARK)?.[0];
      if (mark) yield { outputs, at, html, mark };
    }
  }
}

/** Writes the latest summary into the notebook, where the kernel's own update did not reach. */
export function writeSnapshot(manager: Manager, { mark, data }: Snapshot) {
  for (const each of data ? snapshots(manager) : []) {
    if (each.mark === mark && each.html !== data!["text/html"]) {
      each.outputs.set(each.at, { output_type: "display_data", data, metadata: {} });
    }
  }
}

/**
 * Draws again each widget that JupyterLab gave up on, although it has its model.
 *
 * It looks for a model for 2 s. If restoring the models keeps it busy past that, it never looks again.
 */
export function redrawLost(manager: Manager) {
  for (const { outputs, at, mark } of snapshots(manager)) {
    const drawn = document.querySelector(`.jp-OutputArea-child:has(.${mark}) + *`);
    if (!drawn?.textContent?.endsWith("model not found") || at + 1 >= outputs.length) continue;
    const output = outputs.get(at + 1).toJSON();
    const view = output.data?.[WIDGET] as { model_id: string } | undefined;
    if (view && manager.has_model(view.model_id)) outputs.set(at + 1, output);
  }
}
