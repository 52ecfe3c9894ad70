/** Where the user is on a page, and how a report's address says so. */

import { type Selection, selectionOf } from "./context.ts";
import type { Ops, Page } from "./page.ts";

export interface Place {
  /** Null for the stage that the page opens on. */
  stage: string | null;
  /** The chosen tab of each stage. */
  tabs: Record<string, string>;
  selection: Selection;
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
  const { tabs, selection } = place;
  const stage = place.stage ?? page.start;
  const parts = { stage, tab: tabs[stage], ops: writeOps(selection.ops), row: selection.key };
  const given = Object.entries(parts).filter((part): part is [string, string] => !!part[1]);
  return `#${new URLSearchParams(given)}`.replaceAll("%2C", ",").replaceAll("%3A", ":");
}

/** Other stages keep the `tabs` that they had. */
export function placeAt(address: string, page: Page, tabs: Place["tabs"]): Place {
  const parts = new URLSearchParams(address.slice(1));
  const stage = parts.get("stage") ?? page.start;
  const ops = readOps(parts.get("ops") ?? "", page.opCount);
  return {
    stage,
    tabs: { ...tabs, [stage]: parts.get("tab") ?? "" },
    selection: selectionOf(ops, parts.get("row") ?? undefined),
  };
}
