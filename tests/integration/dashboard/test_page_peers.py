"""The leaderboard, the timeline and a peer's own page, in real Chromium."""

import pytest

from support import ROOT, lasting_report, publish_reports, wait_until
from support.browser import address, press, resize, shows, texts, view

LONG_NAME = "Workstation-of-the-reading-group-in-the-old-physics-building"
LONG_DEVICE = "NVIDIA GeForce RTX 4090 Laptop GPU with Max-Q Design (16 GiB)"
IS_CUT_OFF = """
const edge = document.querySelector("#peers").parentElement.getBoundingClientRect().right;
return [...document.querySelectorAll("#peers td")].filter((cell) => cell.offsetParent)
  .some((cell) => cell.getBoundingClientRect().right > edge || cell.scrollWidth > cell.clientWidth + 1);
"""


@pytest.mark.slow
def test_a_peers_page_has_its_address_its_verdict_and_its_flags_in_words(browser, coordinate, join, start_node):
    coordinator = coordinate(dashboard="127.0.0.1:0")
    peer = join(coordinator, name=LONG_NAME)
    peer.device = LONG_DEVICE
    peer.report_metrics({f"metric/{number}": number / 8 for number in range(32)})
    peer.report(step=1, loss=2.0, samples=700)
    reports = [lasting_report(rate=10.0, total=100) for _ in range(2)]
    fast = lasting_report(rate=10**6, name="rocket", total=100)
    publish_reports(start_node(coordinator.addresses, client_mode=True), *reports, fast)
    resize(browser, 1024, 800)
    browser.get(coordinator.dashboard_url)
    shows(browser, "td.metrics", "metric/1\xa00.125")
    shows(browser, ".condition", "speed outlier")
    wait_until(lambda: len(texts(browser, ".chart")) == 4 + 32)
    for width in 1024, 360:
        resize(browser, width, 800)
        assert not browser.execute_script(IS_CUT_OFF)
        wait_until(lambda width=width: browser.execute_script("return document.documentElement.scrollWidth") == width)

    browser.execute_script("getSelection().selectAllChildren(document.querySelector('.name'))")
    peer.report(step=1, loss=2.0, samples=1000)
    shows(browser, ".samples", "1,700")
    assert browser.execute_script("return getSelection().toString()") == LONG_NAME

    press(browser, ".name")
    shows(browser, "#peer-id", peer.id)
    assert address(browser) == {"peer": peer.id}
    browser.refresh()
    wait_until(lambda: texts(browser, "#peer-rank, #peer-share, #peer-counted") == ["1", "85%", "Yes"])
    assert all(text in texts(browser, "#peer-facts")[0] for text in (LONG_DEVICE, "direct", "Main memory", "Version"))
    assert len(texts(browser, "#peer-metrics dd")) == 32 and "Computing" in texts(browser, "#peer-time")[0]
    wait_until(lambda: texts(browser, "canvas") and "Samples credited" in texts(browser, ".chart h3"))
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    coordinator.pause()
    wait_until(lambda: peer.controller.poll() == "pause")
    shows(browser, "#peer-verdict", "It is paused (the run is paused)")

    browser.back()
    browser.get(f"{coordinator.dashboard_url}?only=flagged")
    wait_until(lambda: texts(browser, ".name") == ["rocket"])
    press(browser, ".name")
    shows(browser, "#peer-flags", "It reports 1,000,000 samples a second. The median peer does 10")
    shows(browser, "#peer-flags", "Effect: It is left out of the run's speed and ETA.")
    assert browser.get_log("browser") == []
    browser.get(f"{coordinator.dashboard_url}?peer=nobody&page=x&from=9&to=1&run=7")
    shows(browser, "#peer-name", "No peer of this run has that ID")


@pytest.mark.slow
def test_among_ten_thousand_shares_have_digits_and_the_best_match_comes_first(browser, machine):
    assert machine.python(ROOT / "benchmarks/made_up_run.py", "run", "--days", 0.1).wait() == 0
    browser.get(url := view(machine, "run"))
    wait_until(lambda: len(texts(browser, ".share")) == 15)
    assert all(0.01 < float(each.removesuffix("%")) < 0.1 for each in texts(browser, ".share"))
    name = next(each.name for each in machine.store().peers if each.name.endswith("-7"))
    browser.find_element("id", "search").send_keys(name)
    wait_until(lambda: texts(browser, ".name")[:1] == [name] and address(browser) == {"q": name})
    assert len(texts(browser, ".name")) > 1
    browser.get(f"{url}?q=ada")
    shows(browser, "#no-peers", "No peer matches")
    assert browser.find_element("id", "search").get_attribute("value") == "ada"


def test_the_timeline_is_paged_and_filtered(browser, coordinate):
    coordinator = coordinate(dashboard="127.0.0.1:0")
    coordinator._refresh.recorder.note("flagged", "rocket got the flag speed_outlier")
    for number in range(120):
        coordinator._refresh.recorder.note("joined", f"peer-{number} joined")
    browser.get(coordinator.dashboard_url)
    shows(browser, "#events-page", "1 to 12 of 122")
    press(browser, "#older")
    wait_until(lambda: texts(browser, "#events .text")[0] == "peer-107 joined")
    browser.find_element("id", "kind").send_keys("Flags")
    wait_until(lambda: texts(browser, "#events .text") == ["rocket got the flag speed_outlier"])
    assert address(browser) == {"kind": "flagged"}
    browser.get(f"{coordinator.dashboard_url}?find=PEER-7+")
    shows(browser, "#events", "peer-7 joined")
    assert len(texts(browser, "#events li")) == 11
