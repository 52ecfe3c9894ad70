import { render } from "preact";
import { useMemo } from "preact/hooks";
import { Blocks } from "./blocks/blocks.tsx";
import { selectionOf, type View, ViewContext } from "./context.ts";
import { Detail } from "./detail.tsx";
import { duration } from "./format.ts";
import type { Ops, Page, Step } from "./page.ts";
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

function stepNote(step: Step): string {
  if (step.status === "ok") return step.seconds > 0 ? duration(step.seconds * 1000) : "done";
  return step.reached ? step.status : step.detail;
}

function StepLabel({ step }: { step: Step }) {
  return (
    <span data-status={step.status} title={step.detail}>
      <b>
        <i aria-hidden="true">{MARKS[step.status]}</i>
        {step.name}
      </b>
      <small>{stepNote(step)}</small>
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
  const step = named(place.step) ?? named(page.start) ?? page.steps[0];
  const tab = step.tabs.find((each) => each.name === place.tabs[step.name]) ?? step.tabs[0];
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
            current={step.name}
            onChoose={(name) => go({ step: name })}
            draw={(at) => <StepLabel step={page.steps[at]} />}
          />
        )}
        <div class={page.ops.length ? "etx-body" : ""}>
          <section class="etx-panel" role="tabpanel" aria-label={step.name} key={step.name}>
            <Blocks blocks={step.lead} />
            {step.tabs.length > 1 && (
              <Tabs
                class="etx-tabs"
                label={`Views of ${step.name}`}
                names={step.tabs.map((each) => each.name)}
                current={tab.name}
                onChoose={(name) =>
                  go({ step: step.name, tabs: { ...place.tabs, [step.name]: name } })}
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
