/** A table that can be searched, filtered and sorted, and whose rows select ops. */

import { useMemo, useRef } from "preact/hooks";
import { itemOf, touches, useView } from "../context.ts";
import { count, isNumeric } from "../format.ts";
import { useKept, useWidth } from "../hooks.ts";
import { List } from "../list.tsx";
import type { TableBlock } from "../page.ts";
import { useSettings } from "../settings.tsx";
import { BodyCell, HeadCell } from "./cells.tsx";
import { CsvLinks } from "./csv.tsx";
import { choicesOf, type Sort, sorted, tagsOf, termsOf, textsOf } from "./rows.ts";
import { shortenerOf } from "./names.ts";
import { needOf, widthsIn } from "./widths.ts";

const FEW_ROWS = 8;
const MEASURED_ROWS = 40;
const BORDER_AND_SCROLLBAR = 18;

interface Filter {
  query: string;
  /** For each column, the value that rows must have, or an empty string. */
  facets: string[];
  onlySelected: boolean;
}

/** The filter and the order. They name columns, and ignore what this table does not have. */
function useTableSettings({ columns }: TableBlock, choices: string[][]) {
  const [get, set] = useSettings();
  const facets = columns.map(({ name }, at) =>
    choices[at].find((value) => value === get(`filter.${name}`)) ?? ""
  );
  const filter: Filter = { query: get("search"), facets, onlySelected: !!get("only") };
  const at = columns.findIndex(({ name }) => name === get("sort").replace(/^-/, ""));
  const sort: Sort = at < 0 ? null : { at, sign: get("sort").startsWith("-") ? -1 : 1 };
  return { filter, sort, set };
}

function useShownRows(block: TableBlock, sort: Sort, { query, facets, onlySelected }: Filter) {
  const { selection } = useView();
  const order = useMemo(() => sorted(block.rows, sort), [block, sort?.at, sort?.sign]);
  const texts = useMemo(() => query ? textsOf(block) : [], [block, !query]);
  return useMemo(() => {
    const terms = termsOf(query);
    const wanted = [...facets.entries()].filter(([, value]) => value);
    if (!terms.length && !wanted.length && !onlySelected) return order;
    return order.filter((row) =>
      terms.every((term) => texts[row].includes(term)) &&
      wanted.every(([at, value]) => tagsOf(block, row, at).includes(value)) &&
      (!onlySelected || touches(selection, block.ops[row]))
    );
  }, [order, query, facets.join("\t"), onlySelected && selection]);
}

interface ToolsProps {
  block: TableBlock;
  filter: Filter;
  linked: boolean;
  choices: string[][];
  shown: number[];
  set(settings: Record<string, string>): void;
}

function Tools({ block, filter, linked, choices, shown, set }: ToolsProps) {
  const { columns, rows } = block;
  return (
    <div class="etx-tools">
      <input
        type="search"
        placeholder="Search"
        aria-label="Search the table"
        value={filter.query}
        onInput={(event) => set({ search: event.currentTarget.value })}
      />
      {choices.map((values, at) =>
        (values.length > 1 || filter.facets[at]) && (
          <select
            key={at}
            aria-label={`Filter by ${columns[at].name}`}
            value={filter.facets[at]}
            onChange={(event) => set({ [`filter.${columns[at].name}`]: event.currentTarget.value })}
          >
            <option value="">{columns[at].name}: all</option>
            {values.map((value) => <option key={value} value={value}>{value}</option>)}
          </select>
        )
      )}
      {linked && (
        <label>
          <input
            type="checkbox"
            checked={filter.onlySelected}
            onChange={() => set({ only: filter.onlySelected ? "" : "selected" })}
          />
          selected only
        </label>
      )}
      <span class="etx-faint etx-count">
        {shown.length < rows.length && `${shown.length.toLocaleString("en-US")} of `}
        {count(rows.length, "row")}
      </span>
      <CsvLinks block={block} shown={shown} />
    </div>
  );
}

/** The one row that the selection came from, or -1, and how to choose another. */
function useChosenRow(block: TableBlock, linked: boolean): [number, (row: number) => void] {
  const { selection, select } = useView();
  const [clicked, setClicked] = useKept(block, "clicked", -1);
  const choose = (row: number) => {
    const item = block.items ? block.items[row] : row;
    setClicked(row);
    if (linked) select(block.ops[row], block.keys && item !== null ? `${block.keys}:${item}` : "");
  };
  const item = block.keys ? itemOf(selection, block.keys) : undefined;
  if (item !== undefined) return [block.items?.indexOf(item) ?? item, choose];
  return [!linked || block.ops[clicked] === selection.ops ? clicked : -1, choose];
}

export function Table({ block }: { block: TableBlock }) {
  const { selection } = useView();
  const { columns, rows, ops } = block;
  const frame = useRef<HTMLDivElement>(null);
  const choices = useMemo(() => columns.map((_, at) => choicesOf(block, at)), [block]);
  const shorteners = useMemo(() => columns.map((_, at) => shortenerOf(block, at)), [block]);
  const { filter, sort, set } = useTableSettings(block, choices);
  const [resized, setResized] = useKept<Record<number, number>>(block, "widths", {});
  const linked = useMemo(() => !!block.keys || ops.some((each) => each.length), [block]);
  const [chosen, choose] = useChosenRow(block, linked);
  const shown = useShownRows(block, sort, filter);
  const reveal = useMemo(
    () =>
      chosen >= 0 ? shown.indexOf(chosen) : shown.findIndex((row) => touches(selection, ops[row])),
    [selection, chosen, shown],
  );

  const room = useWidth(frame) - BORDER_AND_SCROLLBAR;
  const needs = useMemo(
    () =>
      columns.map((column, at) =>
        needOf(column, rows.slice(0, MEASURED_ROWS).map((row) => row[at]))
      ),
    [block],
  );
  const widths = widthsIn(needs, room).map((width, at) => resized[at] ?? width);
  const grid = { gridTemplateColumns: widths.map((width) => `${width}px`).join(" ") };
  const cycleSort = (at: number) => {
    const first = isNumeric(columns[at]) && columns[at].name !== "#" ? -1 : 1;
    const sign = sort?.at !== at ? first : sort.sign === first ? -first : 0;
    set({ sort: sign ? `${sign < 0 ? "-" : ""}${columns[at].name}` : "" });
  };

  const header = (
    <div class="etx-row etx-head" role="row" style={grid}>
      {columns.map((column, at) => (
        <HeadCell
          key={at}
          column={column}
          sign={sort?.at === at ? sort.sign : 0}
          width={widths[at]}
          whole={needs[at].whole}
          onSort={() => cycleSort(at)}
          onResize={(width) => setResized({ ...resized, [at]: width })}
        />
      ))}
    </div>
  );
  const drawRow = (place: number) => {
    const row = shown[place];
    return (
      <div
        class={`etx-row${ops[row].length ? " etx-linked" : ""}${
          row === chosen ? " etx-chosen" : ""
        }`}
        role="row"
        style={grid}
        aria-selected={touches(selection, ops[row])}
        onClick={() => choose(row)}
      >
        {columns.map((column, at) => (
          <BodyCell
            key={at}
            column={column}
            value={rows[row][at]}
            shorten={(text) => shorteners[at](text, row === chosen ? Infinity : widths[at])}
          />
        ))}
      </div>
    );
  };

  return (
    <div class="etx-table" ref={frame}>
      {block.title && <h4>{block.title}</h4>}
      {rows.length > FEW_ROWS && (
        <Tools
          block={block}
          filter={filter}
          linked={linked}
          choices={choices}
          shown={shown}
          set={set}
        />
      )}
      <List
        role="grid"
        label={block.title || "Table"}
        wraps
        count={shown.length}
        rowHeight={27}
        maxHeight={block.short ? 250 : 440}
        minWidth={`${widths.reduce((sum, width) => sum + width, 0)}px`}
        header={header}
        reveal={reveal}
        revealKey={selection}
        onStep={(by) => shown[reveal + by] !== undefined && choose(shown[reveal + by])}
        row={drawRow}
      />
      {!shown.length && <p class="etx-note">No row matches.</p>}
      {rows.length <= FEW_ROWS && <CsvLinks block={block} shown={shown} />}
    </div>
  );
}
