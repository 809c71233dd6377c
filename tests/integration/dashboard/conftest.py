import pytest

from support import need


@pytest.fixture
def browser():
    from support.browser import can_browse, chromium  # selenium, which the other tests here do without

    need(can_browse(), "chromium and chromedriver")
    with chromium() as driver:
        yield driver
