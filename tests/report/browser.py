"""Open a page in a real browser, and fail if it fetches or reports anything."""

import shutil
from contextlib import contextmanager

from installed import lacking
from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        lacking("Chromium", "browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=180_000)


@contextmanager
def opened(browser, path, **options):
    page, events = browser.new_page(offline=True, **options), []
    page.set_default_timeout(120_000)
    page.on("request", lambda r: r.is_navigation_request() or events.append(r.url))
    for kind in ("console", "pageerror"):
        page.on(kind, lambda event: events.append(str(event)))
    page.goto(path.as_uri())
    try:
        yield page
    finally:
        page.close()
    assert not events


def listed(page):
    """The line number of each problem on show, once the list has settled."""
    page.wait_for_selector('#list[aria-busy="false"]', state="attached")
    facts = page.locator("article > header > .facts").all_text_contents()
    return [int(text.rpartition("line ")[2].split()[0]) for text in facts]
