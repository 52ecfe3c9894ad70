/** A scrolling list that draws only the rows in view. */

import {
  elementScroll,
  observeElementOffset,
  observeElementRect,
  Virtualizer,
} from "@tanstack/virtual-core";
import type { ComponentChildren } from "preact";
import { useEffect, useLayoutEffect, useMemo, useReducer, useRef } from "preact/hooks";

interface Props {
  count: number;
  rowHeight: number;
  maxHeight: number;
  label: string;
  role?: "grid" | "listbox";
  /** Rows may be taller than `rowHeight`, and are measured. */
  wraps?: boolean;
  minWidth?: string;
  header?: ComponentChildren;
  /** A row to bring into view whenever it, or `revealKey`, changes. */
  reveal?: number;
  revealKey?: unknown;
  /** The up and down arrows, as -1 and 1. */
  onStep?(by: number): void;
  row(index: number): ComponentChildren;
}

const STEPS: Record<string, number> = { ArrowDown: 1, ArrowUp: -1 };

export function List(props: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const [, redraw] = useReducer((turn: number, _: void) => turn + 1, 0);
  const estimateSize = useMemo(() => () => props.rowHeight, [props.rowHeight]);
  const options = {
    count: props.count,
    estimateSize,
    getScrollElement: () => scroller.current,
    scrollToFn: elementScroll,
    observeElementOffset,
    observeElementRect,
    initialRect: { width: 800, height: props.maxHeight },
    overscan: 6,
    scrollPaddingEnd: props.header ? 34 : 0,
    onChange: () => redraw(),
  };
  const list = useMemo(() => new Virtualizer<HTMLDivElement, HTMLDivElement>(options), []);
  list.setOptions(options);
  useLayoutEffect(() => list._didMount(), []);
  useLayoutEffect(() => list._willUpdate());
  useEffect(() => {
    const index = props.reveal ?? -1;
    if (index < 0 || index >= props.count) return;
    const { startIndex, endIndex } = list.range ?? { startIndex: 0, endIndex: 0 };
    const near = index >= startIndex - 1 && index <= endIndex + 1;
    list.scrollToIndex(index, { align: near ? "auto" : "center" });
  }, [props.reveal, props.revealKey]);

  const onKeyDown = (event: KeyboardEvent) => {
    if (!props.onStep || !(event.key in STEPS)) return;
    event.preventDefault();
    props.onStep(STEPS[event.key]);
  };
  const items = list.getVirtualItems();
  const inner = { minWidth: props.minWidth };
  return (
    <div
      class="etx-scroller"
      ref={scroller}
      tabIndex={0}
      role={props.role ?? "listbox"}
      aria-label={props.label}
      style={{ maxHeight: `${props.maxHeight}px` }}
      onKeyDown={onKeyDown}
    >
      {props.header && <div class="etx-sticky" style={inner}>{props.header}</div>}
      <div style={{ ...inner, height: `${list.getTotalSize()}px` }}>
        <div style={{ transform: `translateY(${items[0]?.start ?? 0}px)` }}>
          {items.map(({ index }) => (
            <div
              key={index}
              data-index={index}
              data-current={index === props.reveal || undefined}
              ref={props.wraps ? list.measureElement : null}
            >
              {props.row(index)}
            </div>
          ))}
        </div>
      </div>
    </div>
  );
}
