"""The page, in real Chromium."""

import re
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import FOREIGN_NAMES, HOSTILE_NAMES, ROOT, lasting_report, publish_reports, wait_until
from support.browser import press, resize, shows, texts, view
from swarmpulse.schemas.text import printable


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
    coordinator = coordinate(dashboard="127.0.0.1:0", max_steps=100, time_limit="2h", public=True)
    browser.get(under_sub_path(coordinator.dashboard_url, stack))
    shows(browser, "#notices", "Waiting for the first peer")
    assert texts(browser, "#join-line") == [coordinator.join_line]
    press(browser, "#copy")
    shows(browser, "#copy", "Copied")
    browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
    assert browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])") == coordinator.join_line

    names = [*HOSTILE_NAMES, *FOREIGN_NAMES, "W" * 64, "<img src=x onerror=alert(1)>"]
    reports = [lasting_report(25, total=99 - n, name=name, device=name) for n, name in enumerate(names)]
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
    browser.get(url := view(machine, "run"))
    shows(browser, "#notices", "No coordinator is running, so these figures are stale")
    with pytest.raises(urllib.error.HTTPError, match="503"):
        urllib.request.urlopen(url + "healthz")


def test_a_large_folder_is_paged_searched_and_themed_by_keyboard(browser, machine):
    assert machine.python(ROOT / "benchmarks/made_up_run.py", "run", "--peers", 300, "--days", 0.5).wait() == 0
    browser.get(view(machine, "run"))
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


@pytest.mark.parametrize("hidden", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_page_that_is_open_when_the_run_ends_keeps_its_final_figures(browser, machine, join, hidden):
    coordinator = machine.coordinator("--dashboard", "127.0.0.1:0", "--max_steps", 100)
    peer = join([coordinator.address])
    peer.report(step=87, loss=2.0, samples=870)
    coordinator.wait_for("The dashboard is at")
    browser.get(re.search(r"The dashboard is at (\S+)", coordinator.err)[1])
    shows(browser, "#percent", "87%")
    if hidden:  # behind more tabs than the browser has connections
        first, url = browser.current_window_handle, browser.current_url
        for _ in range(8):
            browser.switch_to.new_window()
            browser.get(url)
            shows(browser, "#percent", "87%")
        assert texts(browser, "#notices") == [""]
        browser.switch_to.window(first)
        browser.execute_script("Object.defineProperty(document, 'hidden', {value: true})")
        browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")
    peer.report(step=100, loss=1.5, samples=130)
    wait_until(peer.should_stop)
    peer.close()
    assert coordinator.wait() == 0
    browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")
    shows(browser, "#notices", "The run has ended and its coordinator has exited")
    assert texts(browser, "#state, #freshness, #percent, #step") == ["stopped", "Final figures", "100%", "100"]
    assert texts(browser, ".samples") == ["1,000"] and texts(browser, ".notice.bad") == []
    shows(browser, "#marks", "stop: reached step 100")


def test_all_of_it_looks_stale_when_the_coordinator_is_killed_on_a_scrolled_phone_too(browser, machine, train):
    coordinator = machine.coordinator("--dashboard", "127.0.0.1:0", "--max_steps", 10**6)
    train([coordinator.address], name="ada")
    coordinator.wait_for("The dashboard is at")
    resize(browser, 360, 740)
    browser.get(re.search(r"The dashboard is at (\S+)", coordinator.err)[1])
    wait_until(lambda: texts(browser, "#eta") not in ([""], ["\u2013"]) and texts(browser, "#bottleneck") != [""])
    browser.execute_script("document.getElementById('peers').scrollIntoView()")
    coordinator.popen.kill()
    browser.execute_script("document.querySelector('#only [value=flagged]').click()")
    shows(browser, "#state", "stale")
    assert "stale" in browser.title and texts(browser, "#eta, #speed, #active") == ["\u2013"] * 3
    assert texts(browser, "#bottleneck") == [""]
    assert (
        browser.execute_script(
            "const box = document.getElementById('state').getBoundingClientRect();"
            "return scrollY > 500 && document.elementFromPoint(box.x + 5, box.y + 5).id"
        )
        == "state"
    )
    # The filter was applied if the dashboard outlived the coordinator by that moment, and otherwise must not seem so.
    shown = texts(browser, "#only [aria-pressed=true]"), texts(browser, ".condition .pill")
    assert shown in [(["All"], ["was training"]), (["Flagged"], [])]
    wait_until(lambda: not browser.find_element("id", "search").is_enabled())


def test_messages_are_true_of_a_paused_run_that_was_restarted(browser, coordinate):
    with coordinate() as first:
        first.pause("lunch")
    browser.get(coordinate(dashboard="127.0.0.1:0").dashboard_url)
    shows(browser, "#events", "the coordinator started again, and the run is still paused")
    shows(browser, "#bottleneck", "Step 1 waits for the organiser to resume the run.")
    shows(browser, "#notices", "No peer has joined, and the run is paused")
    assert "resumed" not in texts(browser, "#events")[0] and "paused" in browser.title


def test_the_page_shows_pending_and_dropped_work_and_not_the_key(browser, sparse_run, trainee):
    coordinator = sparse_run(dashboard="127.0.0.1:0")
    peer = trainee(coordinator)
    wait_until(lambda: peer.step >= 4)
    coordinator.tune(target_batch_size=10**6)
    coordinator.rollback(1)
    browser.get(coordinator.dashboard_url)
    shows(browser, "#join-note", "Ask the organiser for the join line")
    shows(browser, "#step-detail", "pending")
    coordinator.rollback(0)
    shows(browser, "#notices", "because a rollback, a takeover or a damaged file undid their step")
    assert not browser.find_element("id", "copy").is_displayed()
    assert coordinator.addresses[0][-32:] not in browser.page_source
