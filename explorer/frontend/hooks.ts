import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";

const kept = new WeakMap<object, Map<string, unknown>>();

/** State that a block finds again when its tab comes back. */
export function useKept<T>(block: object, name: string, first: T) {
  const own = kept.get(block) ?? new Map<string, unknown>();
  const state = useState(own.has(name) ? own.get(name) as T : first);
  kept.set(block, own.set(name, state[0]));
  return state;
}

/** The element's width in pixels, which is 0 until it is on the page. */
export function useWidth(element: RefObject<Element | null>): number {
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observed = element.current!;
    const observer = new ResizeObserver(() => setWidth(observed.clientWidth));
    setWidth(observed.clientWidth);
    observer.observe(observed);
    return () => observer.disconnect();
  }, []);
  return width;
}

let drawing: Promise<unknown> = Promise.resolve();
const afterAFrame = (done: TimerHandler) => requestAnimationFrame(() => setTimeout(done, 2));

/** Draws after all earlier turns and a frame, so that a click shows first. Returns a canceller. */
export function inTurn(draw: () => void): () => void {
  let isWanted = true;
  drawing = drawing
    .then(() => isWanted && new Promise(afterAFrame))
    .then(() => isWanted && draw())
    .catch(reportError);
  return () => isWanted = false;
}

/** How many of `count` things to draw: `step` at first, and that many more in each later turn. */
export function useGradually(count: number, step: number): number {
  const [drawn, setDrawn] = useState(step);
  useEffect(() => {
    if (drawn < count) return inTurn(() => setDrawn(drawn + step));
  }, [drawn, count]);
  return drawn;
}

/** Whether the element is in view, or within a screen of that. */
export function useIsNear(element: RefObject<Element | null>): boolean {
  const [isNear, setIsNear] = useState(false);
  useEffect(() => {
    // A margin does not reach into a notebook's own scroller, so the distance is looked at too.
    const observer = new IntersectionObserver((entries) => {
      const { isIntersecting, boundingClientRect: { top, bottom } } = entries.at(-1)!;
      setIsNear(isIntersecting || (top < 2 * innerHeight && bottom > -innerHeight));
    }, { rootMargin: "50%" });
    observer.observe(element.current!);
    return () => observer.disconnect();
  }, []);
  return isNear;
}
