"""The page, in real Chromium."""

import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from browser import can_browse, chromium, resize
from selenium.webdriver import ActionChains, Keys

from support import FOREIGN_NAMES, HOSTILE_NAMES, ROOT, make_report, need, publish_reports, wait_until
from swarmpulse.schemas.text import printable


@pytest.fixture
def browser():
    need(can_browse(), "chromium and chromedriver")
    with chromium() as driver:
        yield driver


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def shows(browser, selector, text):
    return wait_until(lambda: any(text in each for each in texts(browser, selector)))


def press(browser, selector):
    """With the keyboard alone."""
    target = browser.find_element("css selector", selector)
    for _ in range(40):
        if browser.switch_to.active_element == target:
            return ActionChains(browser).send_keys(Keys.ENTER).perform()
        ActionChains(browser).send_keys(Keys.TAB).perform()
    raise AssertionError(f"Tab never reaches {selector}")


def under_sub_path(url, stack):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/runs/ours/"):
                return self.send_error(404)
            with urllib.request.urlopen(url + self.path.removeprefix("/runs/ours/")) as response:
                self.send_response(200)
                for header in response.headers.items():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(response.read())

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Proxy))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}/runs/ours/"


def test_a_live_run_from_empty_to_stale(browser, coordinate, start_node, machine, stack):
    coordinator = coordinate(dashboard="127.0.0.1:0", max_steps=100, time_limit="2h")
    browser.get(under_sub_path(coordinator.dashboard_url, stack))
    shows(browser, "#notices", "Waiting for the first peer")
    assert texts(browser, "#join-line") == [coordinator.join_line]
    press(browser, "#copy")
    shows(browser, "#copy", "Copied")
    browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
    assert browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])") == coordinator.join_line

    names = [*HOSTILE_NAMES, *FOREIGN_NAMES, "W" * 64, "<img src=x onerror=alert(1)>"]
    reports = [make_report(25, total=99 - n, name=name, device=name, at=time.time()) for n, name in enumerate(names)]
    publish_reports(start_node(coordinator.addresses, client_mode=True), *reports)
    wait_until(lambda: texts(browser, ".name") == list(map(printable, names)))
    assert texts(browser, "#percent, #loss, #speed, #active") == ["25%", "2.000", "120", "12"]
    coordinator.pause("<b>lunch</b>")
    shows(browser, "#events", "pause: <b>lunch</b>")
    wait_until(lambda: len(texts(browser, "canvas")) == 3)
    assert texts(browser, "main script, main img, main b") == []
    assert browser.execute_script("return document.getElementById('join').getBoundingClientRect().bottom") < 600
    resize(browser, 360, 740)
    wait_until(lambda: browser.execute_script("return document.documentElement.scrollWidth") == 360)
    assert browser.get_log("browser") == []

    coordinator.close()
    shows(browser, "#notices", "The coordinator does not answer")
    viewer = machine.swarmpulse("dashboard", "--state_dir", "run", "--dashboard", "127.0.0.1:0")
    viewer.wait_for("The dashboard is at")
    browser.get(url := viewer.out.split()[-1])
    shows(browser, "#notices", "No coordinator is running, so these figures are stale")
    with pytest.raises(urllib.error.HTTPError, match="503"):
        urllib.request.urlopen(url + "healthz")


def test_a_large_folder_is_paged_searched_and_themed_by_keyboard(browser, machine):
    assert machine.python(ROOT / "benchmarks/made_up_run.py", "run", "--peers", 300, "--days", 0.5).wait() == 0
    viewer = machine.swarmpulse("dashboard", "--state_dir", "run", "--dashboard", "127.0.0.1:0")
    viewer.wait_for("The dashboard is at")
    browser.get(viewer.out.split()[-1])
    shows(browser, "#page", "1 to 15 of 300")
    wait_until(lambda: len(texts(browser, "canvas")) == 4)
    shows(browser, "#rejected", "bad signature")

    def picture():
        return browser.execute_script("return document.querySelector('canvas').toDataURL()")

    for control in "#theme", "#range [value='3600']", "#axis [value=step]":
        before = picture()
        press(browser, control)
        wait_until(lambda before=before: picture() != before)
    assert browser.execute_script("return getComputedStyle(document.body).backgroundColor") == "rgb(14, 16, 22)"
    press(browser, "#next")
    wait_until(lambda: texts(browser, ".rank")[0] == "16")
    browser.find_element("id", "search").send_keys("-299")
    wait_until(lambda: [name[-4:] for name in texts(browser, ".name")] == ["-299"])
    assert texts(browser, ".condition .pill")[0] == "left"
    assert browser.get_log("browser") == []
