import { useMemo, useState } from "preact/hooks";
import { colourOf, touches, useView } from "../context.ts";
import { cellText, count, isNumeric } from "../format.ts";
import { List } from "../list.tsx";
import type { Cell, TableBlock } from "../page.ts";
import { template, widthOf } from "./widths.ts";

const FEW_ROWS = 8;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Each distinct value's place in order, so that sorting many rows compares only numbers. */
function ranks(rows: Cell[][], at: number): Float64Array {
  const texts = [...new Set(rows.map((row) => row[at]))].filter((value) =>
    typeof value === "string"
  );
  const rank = new Map<Cell, number>(texts.sort(byName).map((text, place) => [text, place]));
  return Float64Array.from(
    rows,
    (row) => row[at] === null ? NaN : rank.get(row[at]) ?? Number(row[at]),
  );
}

export function Table({ block }: { block: TableBlock }) {
  const { page, selection, select } = useView();
  const { columns, rows, ops } = block;
  const [query, setQuery] = useState("");
  const [facets, setFacets] = useState<Record<number, string>>({});
  const [onlySelected, setOnlySelected] = useState(false);
  const [sort, setSort] = useState<{ at: number; sign: number } | null>(null);
  const [chosen, setChosen] = useState(-1);

  const sorted = useMemo(() => {
    const order = rows.map((_, index) => index);
    if (!sort) return order;
    const keys = ranks(rows, sort.at).map((key) => isNaN(key) ? Infinity : key * sort.sign);
    return order.sort((a, b) => keys[a] === keys[b] ? 0 : keys[a] - keys[b]);
  }, [rows, sort]);
  const searchable = useMemo(() => query ? rows.map((row) => row.join(" ").toLowerCase()) : [], [
    rows,
    !query,
  ]);
  const shown = useMemo(() => {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const wanted = Object.entries(facets).filter(([, value]) => value);
    return sorted.filter((index) =>
      words.every((word) => searchable[index].includes(word)) &&
      wanted.every(([at, value]) => rows[index][Number(at)] === value) &&
      (!onlySelected || touches(selection, ops[index]))
    );
  }, [sorted, query, facets, onlySelected && selection]);
  const choices = useMemo(
    () =>
      columns.map((column, at) =>
        column.facet ? [...new Set(rows.map((row) => row[at]))].filter(Boolean) : []
      ),
    [block],
  );
  const linked = useMemo(() => ops.some((each) => each.length), [ops]);

  const choose = (index: number) => {
    setChosen(index);
    if (ops[index].length || block.keys) select(ops[index], block.keys && `${block.keys}:${index}`);
  };
  const own = chosen >= 0 && (ops[chosen] === selection.ops || !ops[chosen]?.length);
  const reveal = useMemo(
    () => own ? shown.indexOf(chosen) : shown.findIndex((index) => touches(selection, ops[index])),
    [selection, chosen, shown],
  );
  const widths = useMemo(() => columns.map(widthOf), [columns]);
  const grid = { gridTemplateColumns: template(widths) };
  const cycleSort = (at: number) => {
    const first = isNumeric(columns[at]) && columns[at].name !== "#" ? -1 : 1;
    setSort(
      sort?.at !== at ? { at, sign: first } : sort.sign === first ? { at, sign: -first } : null,
    );
  };

  const header = (
    <div class="etx-row etx-head" role="row" style={grid}>
      {columns.map((column, at) => (
        <div
          key={at}
          role="columnheader"
          class={isNumeric(column) ? "etx-right" : ""}
          aria-sort={sort?.at !== at ? "none" : sort.sign > 0 ? "ascending" : "descending"}
        >
          <button type="button" onClick={() => cycleSort(at)}>{column.name}</button>
        </div>
      ))}
    </div>
  );
  const drawRow = (place: number) => {
    const index = shown[place];
    return (
      <div
        class={`etx-row${ops[index].length ? " etx-linked" : ""}${
          own && index === chosen ? " etx-chosen" : ""
        }`}
        role="row"
        style={grid}
        aria-selected={touches(selection, ops[index])}
        onClick={() => choose(index)}
      >
        {columns.map((column, at) => {
          const value = rows[index][at];
          const text = cellText(value, column.kind);
          return (
            <div
              key={at}
              role="gridcell"
              class={`etx-cell-${column.kind}${isNumeric(column) ? " etx-right" : ""}`}
              data-value={column.kind === "status" ? text : undefined}
              title={value === null ? undefined : String(value)}
            >
              {column.kind === "backend" && Object.hasOwn(page.colours, text) && (
                <i class="etx-dot" style={{ background: colourOf(page, text) }} />
              )}
              {text}
            </div>
          );
        })}
      </div>
    );
  };

  return (
    <div class="etx-table">
      {block.title && <h4>{block.title}</h4>}
      {rows.length > FEW_ROWS && (
        <div class="etx-tools">
          <input
            type="search"
            placeholder="Search"
            aria-label="Search the table"
            value={query}
            onInput={(event) => setQuery(event.currentTarget.value)}
          />
          {choices.map((values, at) =>
            values.length > 1 && (
              <select
                key={at}
                aria-label={`Filter by ${columns[at].name}`}
                value={facets[at] ?? ""}
                onChange={(event) => setFacets({ ...facets, [at]: event.currentTarget.value })}
              >
                <option value="">{columns[at].name}: all</option>
                {values.map((value) => (
                  <option key={String(value)} value={String(value)}>{value}</option>
                ))}
              </select>
            )
          )}
          {linked && (
            <label>
              <input
                type="checkbox"
                checked={onlySelected}
                onChange={() => setOnlySelected(!onlySelected)}
              />
              selected only
            </label>
          )}
          <span class="etx-faint etx-count">
            {shown.length < rows.length && `${shown.length.toLocaleString("en-US")} of `}
            {count(rows.length, "row")}
          </span>
        </div>
      )}
      <List
        role="grid"
        label={block.title || "Table"}
        wraps
        count={shown.length}
        rowHeight={27}
        maxHeight={block.short ? 250 : 440}
        minWidth={`${widths.reduce((sum, [least]) => sum + least, 0)}px`}
        header={header}
        reveal={reveal}
        revealKey={selection}
        onStep={(by) => shown[reveal + by] !== undefined && choose(shown[reveal + by])}
        row={drawRow}
      />
      {!shown.length && <p class="etx-note">No row matches.</p>}
    </div>
  );
}
