/** The host of a report. Its address holds the place, so that reload, Back and a link all work. */

import { show } from "./app.tsx";
import type { Page } from "./page.ts";
import { fromBase64, unpacked } from "./payload.ts";
import { addressOf, type Place, placeAt, START } from "./place.ts";
import { providePlotly, whenPlotly } from "./plotly.ts";

const embedded = (id: string) => fromBase64(document.getElementById(id)!.textContent!);

// Browsers refuse to change the address as often as a held key repeats.
const PAUSE_MS = 120;

export async function report(element: HTMLElement) {
  const page: Page = await unpacked(embedded("etx-page")).json();
  let place = placeAt(location.hash, page, START);
  // What an arrow key or typing changes is no step in the history.
  let isKeyed = false;
  let waiting: ReturnType<typeof setTimeout> | undefined;
  addEventListener("keydown", ({ key }) => isKeyed = key !== "Enter" && key !== " ", true);
  addEventListener("pointerdown", () => isKeyed = false, true);
  addEventListener("beforeinput", () => isKeyed = true, true);

  const draw = () => show(element, { page, place, go, plotly: whenPlotly });
  const go = (change: Partial<Place>) => {
    place = { ...place, ...change };
    const address = new URL(addressOf(place, page), location.href);
    clearTimeout(waiting);
    if (isKeyed) waiting = setTimeout(() => history.replaceState(null, "", address), PAUSE_MS);
    else if (address.href !== location.href) history.pushState(null, "", address);
    draw();
  };
  addEventListener("hashchange", () => {
    clearTimeout(waiting);
    place = placeAt(location.hash, page, place);
    draw();
  });
  element.replaceChildren();
  draw();
  setTimeout(() => providePlotly(embedded("etx-plotly")));
}
