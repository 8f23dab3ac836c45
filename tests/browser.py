"""A real browser for the pages."""

import contextlib
import shutil

from playwright import sync_api

from tests import helpers

PHONE = {"width": 360, "height": 720}
ODD_NAMES = ["<img src=x onerror=alert(1)>", "crème brûlée", "菊花", "وردة", '"&amp;</td><script>alert(2)<', "=1+1"]
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def opened(url, viewport=PHONE):
    """Gives the page, with the lists `requested` and `faults`: its dialogs, and its errors."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        helpers.unavailable("Chromium is not installed")
    with (
        sync_api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_OFFLINE) as browser,
    ):
        page = browser.new_page(viewport=viewport)
        page.requested, page.faults = [], []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("dialog", lambda dialog: (page.faults.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: page.faults.append(str(error)))
        page.goto(url)
        yield page


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
