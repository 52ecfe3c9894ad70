/** Where the user is on a page, and how a report's address says so. */

import { type Selection, selectionOf } from "./context.ts";
import type { Ops, Page } from "./page.ts";

export interface Place {
  /** Null for the stage that the page opens on. */
  stage: string | null;
  /** The chosen tab of each stage. */
  tabs: Record<string, string>;
  selection: Selection;
  /** The kind of step whose times are shown, or null for the first. */
  step: string | null;
  /** By `viewAt().name`, what was set in each tab, such as a table's search and order. */
  settings: Record<string, Record<string, string>>;
}

export const START: Place = {
  stage: null,
  tabs: {},
  selection: selectionOf([]),
  step: null,
  settings: {},
};

/** The stage and the tab that are shown. A name that the page lacks gives the default. */
export function viewAt({ stage: name, tabs }: Place, page: Page) {
  const named = (name: string | null) => page.steps.find((each) => each.name === name);
  const stage = named(name) ?? named(page.start) ?? page.steps[0];
  const tab = stage.tabs.find((each) => each.name === tabs[stage.name]) ?? stage.tabs.at(0);
  return { stage, tab, name: `${stage.stage ?? ""} ${tab?.name ?? ""}` };
}

/** Reads `3,7-9`, and leaves out whatever is not an op. */
export function readOps(text: string, opCount: number): Ops {
  return [...text.matchAll(/(\d+)(?:-(\d+))?/g)].flatMap(([, first, last = first]) => {
    const length = Math.min(Number(last) + 1, opCount) - Number(first);
    return Array.from({ length }, (_, at) => Number(first) + at);
  });
}

function writeOps(ops: Ops): string {
  const spans: [number, number][] = [];
  for (const op of ops) {
    const span = spans.at(-1);
    if (span?.[1] === op - 1) span[1] = op;
    else spans.push([op, op]);
  }
  return spans.map(([first, last]) => first === last ? first : `${first}-${last}`).join(",");
}

export function addressOf(place: Place, page: Page): string {
  const { tabs, selection, step } = place;
  const stage = place.stage ?? page.start;
  const parts = {
    stage,
    tab: tabs[stage],
    step,
    ...place.settings[viewAt(place, page).name],
    ops: writeOps(selection.ops),
    row: selection.key,
  };
  const given = Object.entries(parts).filter((part): part is [string, string] => !!part[1]);
  return `#${new URLSearchParams(given)}`.replaceAll("%2C", ",").replaceAll("%3A", ":");
}

/** Other stages and tabs stay as they were `before`. */
export function placeAt(address: string, page: Page, before: Place): Place {
  const { stage = page.start, tab = "", step = null, ops = "", row, ...own } = Object.fromEntries(
    new URLSearchParams(address.slice(1)),
  );
  const selection = selectionOf(readOps(ops, page.opCount + page.earlierOps.length), row);
  const place = { ...before, stage, tabs: { ...before.tabs, [stage]: tab }, selection, step };
  return { ...place, settings: { ...before.settings, [viewAt(place, page).name]: own } };
}
