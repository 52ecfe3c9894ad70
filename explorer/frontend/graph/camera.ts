/** Lays the boxes out, and says which part of the picture is in view. */

import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import workerSource from "../../static/layout_worker.js" with { type: "text" };
import type { Layout, Point, Request } from "../layout_worker.ts";
import type { Folded } from "./fold.ts";
import { BOX_HEIGHT, widthOf } from "./shapes.tsx";

export const MOST_BOXES = 500;
const [SHORTEST, TALLEST] = [180, 640];
const MARGIN = 12;
// Below this, labels cannot be read. Only Fit goes further.
const READABLE_ZOOM = 0.75;

/** The boxes that were last laid out, with their layout. */
export function useLayout(folded: Folded): [Folded, Layout] | [] {
  const [done, setDone] = useState<[Folded, Layout] | []>([]);
  useEffect(() => {
    if (!folded.boxes.length || folded.boxes.length > MOST_BOXES) return setDone([]);
    const url = URL.createObjectURL(new Blob([workerSource], { type: "text/javascript" }));
    const worker = new Worker(url);
    const request: Request = {
      sizes: folded.boxes.map((box) => [widthOf(box), BOX_HEIGHT]),
      edges: folded.edges,
    };
    worker.onmessage = ({ data }) => setDone([folded, data]);
    worker.postMessage(request);
    return () => {
      worker.terminate();
      URL.revokeObjectURL(url);
    };
  }, [folded]);
  return done;
}

/** Where to put one edge of the picture: centred if it fits, and otherwise around `focus`. */
function offset(extent: number, room: number, focus: number): number {
  if (extent + 2 * MARGIN <= room + 1) return (room - extent) / 2;
  return Math.max(room - extent - MARGIN, Math.min(MARGIN, room / 2 - focus));
}

/** `focus` is brought into view whenever it, or `focusKey`, changes. */
export function useCamera(
  layout: Layout | undefined,
  width: number,
  focus: Point | undefined,
  focusKey: unknown,
) {
  const [view, setView] = useState({ x: 0, y: 0, zoom: 1 });
  const height = Math.max(SHORTEST, Math.min(TALLEST, (layout?.height ?? 0) + 2 * MARGIN));
  const around = (point: Point, zoom: number) => ({
    zoom,
    x: offset(layout!.width * zoom, width, point.x * zoom),
    y: offset(layout!.height * zoom, height, point.y * zoom),
  });
  const fit = (least = 0) => {
    if (!layout || !width) return;
    const whole = [(width - 2 * MARGIN) / layout.width, (height - 2 * MARGIN) / layout.height];
    setView(around(focus ?? layout.centres[0], Math.max(least, Math.min(1, ...whole))));
  };
  useLayoutEffect(() => {
    if (!focus) return;
    setView((now) => {
      const [x, y] = [now.x + focus.x * now.zoom, now.y + focus.y * now.zoom];
      const inView = x > 40 && x < width - 40 && y > 16 && y < height - 16;
      return inView ? now : around(focus, now.zoom);
    });
  }, [focusKey]);
  useLayoutEffect(() => fit(READABLE_ZOOM), [layout, width]);
  return {
    height,
    transform: `translate(${view.x} ${view.y}) scale(${view.zoom})`,
    fit: () => fit(),
    pan: (dx: number, dy: number) => setView((now) => ({ ...now, x: now.x + dx, y: now.y + dy })),
    zoomBy: (factor: number, x = width / 2, y = height / 2) =>
      setView((now) => ({
        zoom: now.zoom * factor,
        x: x - (x - now.x) * factor,
        y: y - (y - now.y) * factor,
      })),
  };
}
