/** The whole page: its summary, the row of stages, one stage's tabs and the detail pane. */

import { render } from "preact";
import { useMemo } from "preact/hooks";
import { Blocks } from "./blocks/blocks.tsx";
import { selectionOf, type View, ViewContext } from "./context.ts";
import { Detail } from "./detail.tsx";
import { duration } from "./format.ts";
import type { Ops, Page, StageView } from "./page.ts";
import type { Place } from "./place.ts";
import { Top } from "./summary.tsx";
import { Tabs } from "./tabs.tsx";
import { useDark } from "./theme.ts";

/** What the notebook or the report gives the page. It keeps the place, and draws again on `go`. */
export interface Host extends Pick<View, "plotly" | "tries"> {
  page: Page;
  place: Place;
  go(change: Partial<Place>): void;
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

function App({ host }: { host: Host }) {
  const { page, place, go, plotly, tries } = host;
  const dark = useDark();
  const view = useMemo(() => {
    const select = (ops: Ops, key?: string) => go({ selection: selectionOf(ops, key) });
    return { page, dark, selection: place.selection, select, plotly, tries };
  }, [page, dark, place.selection, tries]);
  const onKeyDown = (event: KeyboardEvent) => {
    const hasItsOwnEscape = (event.target as Element).closest("input, select, dialog");
    if (event.key === "Escape" && !hasItsOwnEscape) view.select([]);
  };

  const named = (name: string | null) => page.steps.find((each) => each.name === name);
  const stage = named(place.stage) ?? named(page.start) ?? page.steps[0];
  const tab = stage.tabs.find((each) => each.name === place.tabs[stage.name]) ?? stage.tabs[0];
  return (
    <ViewContext.Provider value={view}>
      <div
        class={page.compact ? "etx etx-compact" : "etx"}
        data-theme={dark ? "dark" : "light"}
        data-lm-suppress-shortcuts="true"
        onKeyDown={onKeyDown}
      >
        {page.summary && <Top title={page.title} summary={page.summary} />}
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
        <div class={page.ops.length ? "etx-body" : ""}>
          <section class="etx-panel" role="tabpanel" aria-label={stage.name} key={stage.name}>
            <Blocks blocks={stage.lead} />
            {stage.tabs.length > 1 && (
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
          {page.ops.length > 0 && <Detail />}
        </div>
        {page.footer.length > 0 && (
          <footer>
            <Blocks blocks={page.footer} />
          </footer>
        )}
      </div>
    </ViewContext.Provider>
  );
}

/** Call again with a new page to update it in place, and with null to remove it. */
export function show(element: HTMLElement, host: Host | null): void {
  render(host && <App host={host} />, element);
}
