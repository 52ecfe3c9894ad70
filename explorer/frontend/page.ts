/** The page as `explorer/views` writes it. The front end draws it, and computes nothing about it. */

export type Ops = number[];
export type Cell = string | number | boolean | null;
export type Tone = "good" | "warning" | "error" | "plain";

export interface Column {
  name: string;
  kind: "text" | "code" | "backend" | "status" | "int" | "number" | "bytes" | "ms" | "percent";
  longest: Cell;
  facet: boolean;
}

export interface TableBlock {
  type: "table";
  title: string;
  columns: Column[];
  rows: Cell[][];
  ops: Ops[];
  keys: string;
  short: boolean;
}

export interface CodeBlock {
  type: "code";
  title: string;
  language: string;
  lines: string[];
  ops: Record<number, Ops>;
  /** Null marks a heading. Without it, lines count from 1. */
  numbers?: (number | null)[];
  margin?: Record<number, [string, number][]>;
  /** Lines that only call the code that the ops come from. */
  callers?: number[];
  copy?: boolean;
}

/** A sign, the text, its ops, and for a changed line the text after. */
export type DiffRow = ["=" | "+" | "-" | "~" | "…", string, Ops, string?];

export interface Pass {
  name: string;
  status: string;
  ms: number;
  definition: string;
  counts: [number, number, number];
  reordered: boolean;
  rows: DiffRow[];
}

export interface Member {
  name: string;
  ops: Ops;
  start: DiffRow[];
  passes: Pass[];
}

export interface PassesBlock {
  type: "passes";
  groups: { label: string; members: Member[] }[];
  info: Record<string, [string, string]>;
}

export interface Figure {
  data: Record<string, unknown>[];
  layout: Record<string, unknown> & { height: number };
}

export interface StripBlock {
  type: "strip";
  title: string;
  runs: [string | null, string, Ops][];
}

export interface FollowBlock {
  type: "follow";
  keys: string;
  items: { ops: Ops; blocks: Block[] }[];
}

export interface FailureBlock {
  type: "failure";
  message: string;
  facts: [string, string][];
  ops: Ops;
}

export type Block =
  | TableBlock
  | CodeBlock
  | PassesBlock
  | StripBlock
  | FollowBlock
  | FailureBlock
  | { type: "note"; text: string; tone: Tone }
  | { type: "plot"; title: string; figure: Figure }
  | { type: "folded"; summary: string; blocks: Block[] }
  | { type: "panes"; blocks: Block[] }
  | { type: "graph" };

export interface Step {
  name: string;
  status: string;
  seconds: number;
  detail: string;
  reached: boolean;
  lead: Block[];
  tabs: { name: string; blocks: Block[] }[];
}

export interface Finding {
  severity: "error" | "warning" | "info";
  message: string;
  advice: string;
  cost: string | null;
  source: string;
  where: string | null;
  ops: Ops;
  fix: string | null;
  code: CodeBlock | null;
}

export interface Summary {
  subtitle: string;
  tone: Tone;
  verdict: string;
  stats: [string, string, string][];
  findings: Finding[];
}

export interface Op {
  op: string;
  call: string;
  module: string;
  frames: [number, number][];
  place: string | null;
  partition: string | null;
  inputs: Ops;
  ms: number | null;
  story: [string, string, number?][];
}

export interface Page {
  title: string;
  summary: Summary | null;
  steps: Step[];
  start: string;
  colours: Record<string, string>;
  ops: Op[];
  files: { name: string; path: string; lines: Record<number, string> }[];
  footer: Block[];
}
