/** Shortens the names in a column, and keeps the parts in which they differ. */

import type { TableBlock } from "../page.ts";
import { valuesOf } from "./rows.ts";
import { fits } from "./widths.ts";

/** A name in parts, each with what is shown in its place, if anything else is. */
export type Parts = [text: string, instead?: "…" | ""][];
type Shortener = (text: string, width: number) => Parts;

// A prefix that many kernels and ops share.
const FAMILY =
  /^(aoti_torch_[a-z]+_|(cpp|triton_[a-z]+)_fused_|quantized_decomposed[._]|aten(::|_))/;
const DOTTED = /^[^\s/:]+\.[^\s/:]+$/;

const shownOf = (parts: Parts) => parts.map(([text, instead]) => instead ?? text).join("");

function withoutFamily(text: string, width: number): Parts {
  const family = text.match(FAMILY)?.[0];
  if (!family || fits(text, "code", width)) return [[text]];
  const name = text.slice(family.length);
  // A name that loses its middle too gets only that one ellipsis.
  return [[family, fits(`…${name}`, "code", width) ? "…" : ""], [name]];
}

/** Each path that another continues, with the names that follow it. */
function forksOf(paths: Iterable<string>): Map<string, Set<string>> {
  const forks = new Map<string, Set<string>>();
  for (const path of paths) {
    let before = "";
    for (const name of path.split(".")) {
      forks.set(before, (forks.get(before) ?? new Set<string>()).add(name));
      before += `${name}.`;
    }
  }
  return forks;
}

/** The path with these of its names hidden, with the dots around them. */
function hiding(names: string[], hidden: Set<number>): Parts {
  const parts: Parts = [];
  const append = (text: string, isHidden: boolean) => {
    const last = parts.at(-1);
    if (last && !!last[1] === isHidden) last[0] += text;
    else parts.push(isHidden ? [text, "…"] : [text]);
  };
  names.forEach((name, at) => {
    if (at) append(".", hidden.has(at) || hidden.has(at - 1));
    append(name, hidden.has(at));
  });
  return parts;
}

/** A path first loses the names that it shares with its neighbours, then its other words. */
function shortPath(text: string, width: number, forks: Map<string, Set<string>>): Parts {
  const names = text.split(".");
  const isFork = (at: number) =>
    forks.get(names.slice(0, at).map((name) => `${name}.`).join(""))!.size > 1;
  const inner = [...names.keys()].slice(0, -1);
  const words = inner.filter((at) => !/^\d+$/.test(names[at]));
  const hidden = new Set<number>();
  for (const at of [...inner.filter((at) => !isFork(at)), ...words.filter(isFork)]) {
    if (fits(shownOf(hiding(names, hidden)), "path", width)) break;
    hidden.add(at);
  }
  return hiding(names, hidden);
}

export function shortenerOf({ columns, rows }: TableBlock, at: number): Shortener {
  if (columns[at].kind === "code") return withoutFamily;
  let forks: Map<string, Set<string>> | undefined;
  return (text, width) => {
    if (!DOTTED.test(text) || fits(text, "path", width)) return [[text]];
    forks ??= forksOf(Array.from(valuesOf(rows, at), String));
    return shortPath(text, width, forks);
  };
}
