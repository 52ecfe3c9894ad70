"""Moves about a page in the browser."""

import re

from playwright.sync_api import expect

NARROW = {"width": 900, "height": 800}
LAPTOP = {"width": 1280, "height": 800}
MS = {"s": 1000, "ms": 1, "µs": 0.001}


def go(page, step, tab=None):
    page.click(f'.etx-steps [data-name="{step}"]')
    if tab:
        page.click(f'.etx-tabs [data-name="{tab}"]')


def every_view(page):
    for step in page.locator(".etx-steps button").all() or [None]:
        if step:
            step.click()
        for tab in page.locator(".etx-tabs button").all() or [None]:
            if tab:
                tab.click()
            for choice in page.locator(".etx-choice button").all() or [None]:
                if choice:
                    choice.click()
                for plot in page.locator(".etx-plot").all():
                    expect(plot.locator(".main-svg").first).to_be_visible()
                yield


def column(page, at):
    return page.locator(f".etx-panel .etx-row:not(.etx-head) > :nth-child({at})")


def key_columns_out_of_view(page):
    return page.evaluate("""() => [...document.querySelectorAll("[data-key]")]
        .filter((head) => head.getBoundingClientRect().right >
            head.closest(".etx-scroller").getBoundingClientRect().right)
        .map((head) => head.textContent)""")


def click_centre(page, mark):
    """Plotly covers its marks with a layer that takes the clicks."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def widest_bar(page):
    page.locator(".etx-plot .point").first.wait_for(state="attached")
    return max(page.locator(".etx-plot .point").all(), key=lambda bar: bar.bounding_box()["width"])


def settled(page):
    """Waits for the frames in which the detail pane finds its place."""
    frame = "await new Promise(requestAnimationFrame);"
    page.evaluate(f"async () => {{ {frame * 4} }}")


def focused_row_is_covered(page):
    settled(page)
    return page.evaluate("""() => {
        const row = document.querySelector(":focus [data-current]")?.getBoundingClientRect();
        const pane = document.querySelector(".etx-detail")?.getBoundingClientRect();
        return !!row && !!pane && row.left < pane.right && pane.left < row.right &&
            row.top < pane.bottom && pane.top < Math.min(row.bottom, innerHeight);
    }""")


def costs(page):
    """Each measured cost on the page, as its text, its milliseconds and those of its whole."""
    time = r"([\d.]+) (s|ms|µs)"
    for text in page.locator(".etx-finding").all_text_contents():
        if found := re.search(rf"Cost: {time}, [^.]*?(?: of |\(){time}", text):
            yield found[0], float(found[1]) * MS[found[2]], float(found[3]) * MS[found[4]]
        else:
            assert not re.search(rf"Cost: {time}", text), f"a cost of no whole: {text}"


def costs_over_their_whole(page):
    return [text for text, ms, whole in costs(page) if ms > whole]
