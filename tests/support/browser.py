"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import os
import shutil
from urllib.parse import parse_qsl, urlsplit

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

from support import wait_until

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def can_browse():
    return all(map(shutil.which, ["chromium", "chromedriver"]))


@contextlib.contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        resize(driver, 1280, 800)
        yield driver


def resize(driver, width, height, scale=1):
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 600}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def shows(browser, selector, text):
    return wait_until(lambda: any(text in each for each in texts(browser, selector)))


def focus(browser, selector):
    """With the keyboard alone."""
    target = browser.find_element("css selector", selector)
    for _ in range(80):
        if browser.switch_to.active_element == target:
            return ActionChains(browser)
        ActionChains(browser).send_keys(Keys.TAB).perform()
    raise AssertionError(f"Tab never reaches {selector}")


def press(browser, selector):
    focus(browser, selector).send_keys(Keys.ENTER).perform()


def address(browser):
    return dict(parse_qsl(urlsplit(browser.current_url).query))


def view(machine, *folders):
    """Starts `swarmpulse dashboard`, and returns its URL."""
    viewer = machine.swarmpulse("dashboard", "--state_dir", *folders, "--dashboard", "127.0.0.1:0")
    viewer.wait_for("The dashboard is at")
    return viewer.out.split()[-1]
