/** The whole page: its summary, the row of stages, one stage's tabs and the detail pane. */

import { render } from "preact";
import { useMemo } from "preact/hooks";
import { Blocks } from "./blocks/blocks.tsx";
import { opAt, selectionOf, type View, ViewContext } from "./context.ts";
import { Detail } from "./detail.tsx";
import { duration } from "./format.ts";
import type { Ops, Page, StageView } from "./page.ts";
import { type Place, viewAt } from "./place.ts";
import { Apart, SettingsContext } from "./settings.tsx";
import { Top } from "./summary.tsx";
import { Tabs } from "./tabs.tsx";
import { useDark } from "./theme.ts";

/** What the notebook or the report gives the page. It keeps the place, and draws again on `go`. */
export interface Host extends Pick<View, "go" | "plotly" | "tries"> {
  page: Page;
  place: Place;
}

const MARKS: Record<string, string> = {
  ok: "✓",
  failed: "✕",
  skipped: "–",
  unavailable: "⊘",
  interrupted: "!",
  running: "●",
};

function stageNote(stage: StageView): string {
  if (stage.status === "ok") return stage.seconds > 0 ? duration(stage.seconds * 1000) : "done";
  return stage.reached ? stage.status : stage.detail;
}

function StageLabel({ stage }: { stage: StageView }) {
  return (
    <span data-status={stage.status} title={stage.detail}>
      <b>
        <i aria-hidden="true">{MARKS[stage.status]}</i>
        {stage.name}
      </b>
      <small>{stageNote(stage)}</small>
    </span>
  );
}

function StepChoice({ names, current, go }: { names: string[]; current: number; go: Host["go"] }) {
  return (
    <div class="etx-tools">
      <span class="etx-faint">Op times are of one step of</span>
      <Tabs
        class="etx-timed"
        label="Step"
        names={names}
        current={names[current]}
        onChoose={(step) => go({ step })}
      />
    </div>
  );
}

function Panel({ host: { page, place, go } }: { host: Host }) {
  const { stage, tab } = viewAt(place, page);
  return (
    <section class="etx-panel" role="tabpanel" aria-label={stage.name} key={stage.name}>
      <Apart name="lead">
        <Blocks blocks={stage.lead} />
      </Apart>
      {tab && stage.tabs.length > 1 && (
        <Tabs
          class="etx-tabs"
          label={`Views of ${stage.name}`}
          names={stage.tabs.map((each) => each.name)}
          current={tab.name}
          onChoose={(name) =>
            go({ stage: stage.name, tabs: { ...place.tabs, [stage.name]: name } })}
        />
      )}
      {tab && <Blocks key={tab.name} blocks={tab.blocks} />}
    </section>
  );
}

/** JupyterLab looks for this mark on the focused element itself, or `d d` would delete the cell. */
const keepKeys = (event: FocusEvent) =>
  (event.target as Element).setAttribute("data-lm-suppress-shortcuts", "true");

function App({ host }: { host: Host }) {
  const { page, place, go, plotly, tries } = host;
  const dark = useDark();
  const step = Math.max(0, page.timedSteps.indexOf(place.step ?? ""));
  const view = useMemo(() => {
    const select = (ops: Ops, key?: string) => go({ selection: selectionOf(ops, key) });
    return { page, dark, selection: place.selection, select, step, go, plotly, tries };
  }, [page, dark, place.selection, step, tries]);
  const onKeyDown = (event: KeyboardEvent) => {
    const hasItsOwnEscape = (event.target as Element).closest("input, select, dialog");
    if (event.key === "Escape" && !hasItsOwnEscape) view.select([]);
  };

  const { stage, name } = viewAt(place, page);
  const values = place.settings[name] ?? {};
  const change = (changed: Record<string, string>) =>
    go({ settings: { ...place.settings, [name]: { ...values, ...changed } } });
  const open = (stage: string, tab: string) => go({ stage, tabs: { ...place.tabs, [stage]: tab } });
  const hasPane = page.ops.length > 0 || place.selection.ops.some((id) => opAt(page, id));
  return (
    <ViewContext.Provider value={view}>
      <SettingsContext.Provider value={{ view: name, values, change, prefix: "" }}>
        <div
          class={page.compact ? "etx etx-compact" : "etx"}
          data-theme={dark ? "dark" : "light"}
          onFocusIn={keepKeys}
          onKeyDown={onKeyDown}
        >
          <div class={hasPane ? "etx-body" : ""}>
            <div>
              {page.summary && <Top title={page.title} summary={page.summary} open={open} />}
              {page.steps.length > 1 && (
                <Tabs
                  class="etx-steps"
                  label="Stages"
                  names={page.steps.map((each) => each.name)}
                  current={stage.name}
                  onChoose={(name) => go({ stage: name })}
                  draw={(at) => <StageLabel stage={page.steps[at]} />}
                />
              )}
              {page.timedSteps.length > 1 && (
                <StepChoice names={page.timedSteps} current={step} go={go} />
              )}
              <Panel host={host} />
            </div>
            {hasPane && <Detail />}
          </div>
          {page.footer.length > 0 && (
            <footer>
              <Apart name="footer">
                <Blocks blocks={page.footer} />
              </Apart>
            </footer>
          )}
        </div>
      </SettingsContext.Provider>
    </ViewContext.Provider>
  );
}

/** Call again with a new page to update it in place, and with null to remove it. */
export function show(element: HTMLElement, host: Host | null): void {
  render(host && <App host={host} />, element);
}
