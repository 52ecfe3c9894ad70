/** The host of a report. Its address holds the place, so that reload, Back and a link all work. */

import { show } from "./app.tsx";
import type { Page } from "./page.ts";
import { fromBase64, unpacked } from "./payload.ts";
import { addressOf, type Place, placeAt } from "./place.ts";
import { providePlotly, whenPlotly } from "./plotly.ts";

const embedded = (id: string) => fromBase64(document.getElementById(id)!.textContent!);

export async function report(element: HTMLElement) {
  const page: Page = await unpacked(embedded("etx-page")).json();
  let place = placeAt(location.hash, page, {});
  const draw = () => show(element, { page, place, go, plotly: whenPlotly });
  const go = (change: Partial<Place>) => {
    place = { ...place, ...change };
    location.hash = addressOf(place, page);
    draw();
  };
  addEventListener("hashchange", () => {
    if (location.hash === addressOf(place, page)) return;
    place = placeAt(location.hash, page, place.tabs);
    draw();
  });
  element.replaceChildren();
  draw();
  setTimeout(() => providePlotly(embedded("etx-plotly")));
}
