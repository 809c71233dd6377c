"""The charts, in real Chromium."""

import json
import time
import urllib.request

import pytest
from selenium.webdriver import ActionChains, Keys

from support import ROOT, wait_until
from support.browser import address, focus, press, resize, shows, texts, view

DAY = 86400
NOTE_LABELS = """
window.labels = [];
const fillText = CanvasRenderingContext2D.prototype.fillText;
CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
  labels.push(text);
  fillText.call(this, text, ...place);
};
"""


def lines(browser, url):
    """What the loss chart would draw from that answer."""
    script = """
    const [url, done] = arguments;
    Promise.all([import("./curves.js"), fetch(url).then((answer) => answer.json())])
      .then(([curves, history]) => done(curves.lineOf({...history, origin: 0}, {field: "loss"}, "time")));
    """
    return browser.execute_async_script(script, url)


def touch(browser, kind, *points):
    fingers = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(points)]
    browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})


def span(browser):
    shown = address(browser)
    return float(shown["to"]) - float(shown["from"]) if "from" in shown else None


@pytest.mark.slow
def test_a_month_is_zoomed_by_keys_mouse_and_fingers_and_has_no_false_outage(browser, machine):
    assert machine.python(ROOT / "benchmarks/made_up_run.py", "run", "--peers", 20, "--days", 30).wait() == 0
    browser.get(url := view(machine, "run"))
    wait_until(lambda: len(texts(browser, "canvas")) == 4)
    for stretch in "", f"last={DAY}", f"last={7 * DAY}":
        assert None not in lines(browser, f"api/history?{stretch}")[1]

    plot = browser.find_element("css selector", ".plot .u-over")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", plot)
    width = plot.size["width"]
    ActionChains(browser).move_to_element(plot).click_and_hold().move_by_offset(width // 4, 0).release().perform()
    assert wait_until(lambda: span(browser)) == pytest.approx(7.5 * DAY, rel=0.05)
    ActionChains(browser).move_to_element(browser.find_element("id", "history-title")).perform()
    keys = focus(browser, ".plot")
    keys.send_keys(Keys.PAGE_UP).perform()
    peak = texts(browser, ".readout")[0]
    assert float(peak.split()[0]) > 4
    for _ in range(3):
        before = span(browser)
        ActionChains(browser).send_keys(Keys.PAGE_UP, "+").perform()
        wait_until(lambda before=before: span(browser) < before / 2)
    shown = address(browser)
    assert float(shown["from"]) < time.time() - 11.1 * DAY < float(shown["to"])
    inside = [at for at in lines(browser, "api/history")[0] if float(shown["from"]) <= at <= float(shown["to"])]
    assert len(lines(browser, f"api/history?start={shown['from']}&end={shown['to']}")[0]) > 2 * len(inside)

    browser.refresh()
    wait_until(lambda: len(texts(browser, "canvas")) == 4)
    focus(browser, ".plot").send_keys(Keys.PAGE_UP).perform()
    assert texts(browser, ".readout")[0] == peak and address(browser) == shown
    ActionChains(browser).send_keys("0").perform()
    wait_until(lambda: span(browser) is None)

    resize(browser, 390, 800)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})
    browser.get(url)
    wait_until(lambda: len(texts(browser, "canvas")) == 4)
    middle = "const plot = document.querySelector('.u-over'); plot.scrollIntoView({block: 'center'});"
    middle += "const box = plot.getBoundingClientRect(); return [box.x + box.width / 2, box.y + box.height / 2]"
    x, y = browser.execute_script(middle)
    touch(browser, "touchStart", (x, y))
    touch(browser, "touchEnd")
    wait_until(lambda: " · " in texts(browser, ".readout")[0])
    touch(browser, "touchStart", (x - 20, y), (x + 20, y))
    for apart in 40, 60, 80:
        touch(browser, "touchMove", (x - apart, y), (x + apart, y))
    touch(browser, "touchEnd")
    assert wait_until(lambda: span(browser)) == pytest.approx(7.5 * DAY, rel=0.05)
    assert browser.get_log("browser") == []


def test_each_mark_names_itself_and_a_ban_shows_everywhere(browser, coordinate, train):
    coordinator = coordinate(dashboard="127.0.0.1:0", max_steps=10**6)
    train(coordinator, name="ada")
    history = coordinator.dashboard_url + "api/history"
    # Not every turn leaves a point, and a chart without points is not drawn.
    wait_until(lambda: any(json.load(urllib.request.urlopen(history))["loss"]))
    coordinator.pause("lunch")
    coordinator.resume("fed")
    coordinator.extend("going well", max_steps=10**7)
    coordinator.ban("ada", "cheats")
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": NOTE_LABELS})
    browser.get(f"{coordinator.dashboard_url}?from={time.time() - 3600:.0f}&to={time.time() + 3600:.0f}")
    wait_until(lambda: "1 pause, 2 resume, 3 extend, 4 ban" in browser.execute_script("return labels"))
    *decisions, ban = texts(browser, "#marks .text")
    assert decisions == ["pause: lunch", "resume: fed", "extend: going well"]
    assert ban.startswith("banned ada (") and ban.endswith(": cheats")
    shows(browser, "#notices", "1 peer is banned, and no other has reported")
    shows(browser, "#bottleneck", "a peer that is not banned")
    browser.find_element("id", "search").send_keys("ada")
    shows(browser, ".condition", "banned")
    press(browser, ".name")
    shows(browser, "#peer-verdict", "The organiser has banned it")
    shows(browser, "#events", ": cheats")


@pytest.mark.slow
def test_runs_are_overlaid_with_their_own_metrics(browser, coordinate, join, machine):
    for name, loss in ("slow", 3.0), ("fast", 1.0):
        with coordinate(name) as coordinator, join(coordinator) as peer:
            for step in 1, 2:
                peer.report_metrics({"accuracy": step / 4, f"only/{name}": 1})
                peer.report(step=step, loss=loss, samples=1)
                wait_until(lambda step=step: coordinator.status().step == step)
                turn = coordinator.status().updated_at
                wait_until(lambda turn=turn: coordinator.status().updated_at > turn + 0.3)
    browser.get((url := view(machine, "slow", "fast")) + "?axis=step")
    wait_until(lambda: texts(browser, ".chart h3")[4:] == ["accuracy", "only/fast", "only/slow"])
    focus(browser, ".plot").send_keys(Keys.END).perform()
    assert texts(browser, ".readout")[0] == "slow 3.000 · fast 1.000 · step 2"
    assert texts(browser, ".readout")[4] == "slow 0.5 · fast 0.5 · step 2"
    press(browser, "#runs [value='1']")
    wait_until(lambda: texts(browser, "#run-id, #loss") == ["fast", "1.000"])
    press(browser, "#axis [value=time]")
    wait_until(
        lambda: focus(browser, ".plot").send_keys(Keys.END).perform() or "after" in texts(browser, ".readout")[0]
    )
    assert json.load(urllib.request.urlopen(url + "api/status?run=1"))["run_id"] == "fast"
    assert browser.get_log("browser") == []
