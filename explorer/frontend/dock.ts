/** Keeps the detail pane, which is docked at the foot of the window, off what has the focus. */

import type { RefObject } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";

const GAP = 6;

/** The current row, line or box of the focused list or graph, or else the focused control. */
function focusedIn(content: Element): Element | null {
  const focused = content.querySelector(":focus");
  const isLarge = focused?.matches(".etx-scroller, .etx-graph, .etx-plot");
  return isLarge ? focused!.querySelector("[data-current]") : focused;
}

/**
 * The pane slides down as far as it must. After a key, the page then scrolls to show all of it;
 * after a click, nothing moves under the pointer.
 */
export function useDock(pane: RefObject<HTMLElement | null>, selection: unknown) {
  const settle = useRef(() => {});
  useLayoutEffect(() => {
    const element = pane.current!;
    const content = element.previousElementSibling!;
    let [isKeyed, pointerY, frame] = [false, -Infinity, 0];
    const giveWay = (makesRoom = false) => {
      element.style.bottom = "";
      if (getComputedStyle(element).bottom === "auto") return;
      const own = element.getBoundingClientRect();
      const row = focusedIn(content)?.getBoundingClientRect();
      const lowest = row && (makesRoom || row.top < own.bottom) ? row.bottom : pointerY;
      if (lowest + GAP <= own.top) return;
      element.style.bottom = `${own.top - lowest - GAP}px`;
      if (makesRoom) element.scrollIntoView({ block: "nearest" });
    };
    settle.current = () => {
      giveWay();
      // A list scrolls to its row only after it is drawn.
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => {
        frame = requestAnimationFrame(() => giveWay(isKeyed && !!focusedIn(content)));
      });
    };
    const listening = new AbortController();
    const options = { capture: true, signal: listening.signal };
    const pointAt = (y: number, byKey: boolean) => [pointerY, isKeyed] = [y, byKey];
    content.addEventListener(
      "pointerdown",
      (e) => pointAt((e as MouseEvent).clientY, false),
      options,
    );
    content.addEventListener("focusin", settle.current, options);
    element.addEventListener("pointerdown", () => isKeyed = false, options);
    addEventListener("keydown", () => pointAt(-Infinity, true), options);
    addEventListener("scroll", () => {
      pointerY = -Infinity;
      giveWay();
    }, options);
    const resizes = new ResizeObserver(() => giveWay());
    resizes.observe(element);
    resizes.observe(content);
    return () => {
      listening.abort();
      resizes.disconnect();
      cancelAnimationFrame(frame);
    };
  }, []);
  useLayoutEffect(() => settle.current(), [selection]);
}
