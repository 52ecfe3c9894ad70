// deno-fmt-ignore-file
// The page's types. Do not edit: they are declared and documented in `explorer/views/schema.py`,
// and `python tests/make_page_ts.py` writes this file from that one.

export type Ops = number[];
export type Cell = string | number | boolean | null;
export type Tone = "good" | "warning" | "error" | "plain";
export type CellKind = "text" | "path" | "code" | "backend" | "status" | "int" | "number" | "bytes" | "ms" | "percent";
export type Block = TableBlock | CodeBlock | PassesBlock | StripBlock | FollowBlock | FailureBlock | NoteBlock | PlotBlock | FoldedBlock | PanesBlock | GraphBlock | ChoiceBlock | ByStepBlock;

export interface ColumnHeader {
  name: string;
  kind: CellKind;
  longest: Cell;
  facet: boolean;
  key: boolean;
  tags: string[][] | null;
  exact: Cell[] | null;
}

export interface TableBlock {
  type: "table";
  title: string;
  columns: ColumnHeader[];
  rows: Cell[][];
  ops: Ops[];
  keys: string;
  items: (number | null)[] | null;
  short: boolean;
}

export interface CodeBlock {
  type: "code";
  title: string;
  language: string;
  lines: string[];
  ops: Record<number, Ops>;
  numbers?: (number | null)[] | null;
  margin?: Record<number, [string, number][]> | null;
  callers?: number[] | null;
  copy?: boolean;
}

export type DiffRow = [sign: "=" | "+" | "-" | "~" | "…", text: string, ops: Ops, after?: string];

export type PassCounts = [added: number, removed: number, changed: number];

export interface PassError {
  status: "match" | "wrong" | "unchecked";
  height: number;
  label: string;
  words: string;
}

export interface Pass {
  name: string;
  status: string;
  ms: number;
  definition: string;
  counts: PassCounts;
  reordered: boolean;
  rows: DiffRow[];
  error: PassError | null;
}

export interface Member {
  name: string;
  ops: Ops;
  start: DiffRow[];
  passes: Pass[];
}

export interface PassGroup {
  label: string;
  members: Member[];
}

export type PassDoc = [summary: string, rest: string, location: string];

export interface PassesBlock {
  type: "passes";
  groups: PassGroup[];
  info: Record<string, PassDoc>;
}

export type StripRun = [place: string | null, name: string, ops: Ops];

export interface StripBlock {
  type: "strip";
  title: string;
  runs: StripRun[];
}

export interface FollowItem {
  ops: Ops;
  ms: number | null;
  blocks: Block[];
}

export interface FollowBlock {
  type: "follow";
  keys: string;
  first: number;
  first_label: string;
  unrelated: string;
  items: FollowItem[];
}

export interface FailureBlock {
  type: "failure";
  message: string;
  facts: [string, string][];
  ops: Ops;
}

export interface NoteBlock {
  type: "note";
  text: string;
  tone: Tone;
}

export interface PlotBlock {
  type: "plot";
  title: string;
  figure: Record<string, unknown>;
}

export interface FoldedBlock {
  type: "folded";
  summary: string;
  blocks: Block[];
}

export interface PanesBlock {
  type: "panes";
  blocks: Block[];
}

export type GraphGroup = [label: string, note: string, parent: number];

export interface Folding {
  name: string;
  groups: GraphGroup[];
  parents: number[];
  opened: number[];
}

export interface GraphBlock {
  type: "graph";
  foldings: Folding[];
}

export interface ChoiceBlock {
  type: "choice";
  label: string;
  tabs: Tab[];
}

export interface ByStepBlock {
  type: "by_step";
  blocks: Block[][];
}

export interface Tab {
  name: string;
  blocks: Block[];
}

export interface StageView {
  name: string;
  stage: string | null;
  status: string;
  seconds: number;
  detail: string;
  reached: boolean;
  lead: Block[];
  tabs: Tab[];
}

export interface Finding {
  severity: "error" | "warning" | "info";
  message: string;
  advice: string;
  evidence: string;
  cost: string | null;
  minor: boolean;
  source: string;
  where: string | null;
  ops: Ops;
  item: string | null;
  step: string | null;
  fix: string | null;
  code: CodeBlock[];
}

export type Stat = [label: string, value: string, note: string, table: [string, string] | null];

export interface Claim {
  name: string;
  status: "yes" | "no" | "unchecked";
  detail: string;
}

export interface Fact {
  label: string;
  text: string;
  stressed: boolean;
}

export interface Summary {
  subtitle: string;
  chosen: string;
  tone: Tone;
  verdict: string;
  claims: Claim[];
  gaps: string[];
  stats: Stat[];
  legend: string;
  facts: Fact[];
  findings: Finding[];
}

export type StoryLine = [stage: string, text: string, cause?: number];

export type OpFrame = [file: number, line: number];

export interface Op {
  op: string;
  origin: string;
  call: string;
  module: string;
  frames: OpFrame[];
  place: string | null;
  partition: string | null;
  inputs: Ops;
  times: (number | null)[];
  story: StoryLine[];
}

export interface SourceFile {
  name: string;
  path: string;
  lines: Record<number, string>;
}

export interface Page {
  title: string;
  summary: Summary | null;
  steps: StageView[];
  start: string;
  colours: Record<string, string>;
  ops: Op[];
  opCount: number;
  earlierOps: Op[];
  findings: Finding[];
  timedSteps: string[];
  compact: boolean;
  files: SourceFile[];
  footer: Block[];
}
