import gc

import pytest

from swarmpulse.swarm.runtime.garbage import collecting_rarely


@pytest.fixture(autouse=True)
def threshold():
    usual = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*usual)


def test_nothing_is_collected_meanwhile_and_the_setting_returns_also_when_two_overlap():
    first, second = collecting_rarely(), collecting_rarely()
    first.__enter__()
    second.__enter__()
    before = gc.get_stats()[0]["collections"]
    kept = [[] for _ in range(10_000)]
    assert kept and gc.get_stats()[0]["collections"] == before
    for each in first, second:
        each.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 700


@pytest.mark.parametrize("chosen", [0, 5000])
def test_the_programs_own_choice_stays(chosen):
    with collecting_rarely():
        gc.set_threshold(chosen)
    with collecting_rarely():
        assert bool(gc.get_threshold()[0]) == bool(chosen)
    assert gc.get_threshold()[0] == chosen
