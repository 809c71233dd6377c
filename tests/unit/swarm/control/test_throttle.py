import pytest

from swarmpulse.swarm.control.throttle import ActiveHours, Thermostat, rest_after


def test_one_pause_and_one_resume():
    thermostat = Thermostat(85, 75)
    assert [thermostat.read(celsius) for celsius in (80, 86, 83, 74, 80)] == [False, True, True, False, False]


def test_a_lost_sensor_does_not_pause_for_good():
    thermostat = Thermostat(80)
    assert [thermostat.read(celsius) for celsius in (81, 71, None)] == [True, True, False]


@pytest.mark.parametrize(
    ("span", "inside", "outside"),
    [
        ("22:00-07:00", [22, 0, 6.99], [7, 12, 21.99]),
        ("9-17.30", [9, 17.4], [8.99, 17.5]),
        ("0:00 - 24:00", [0, 23.99], []),
    ],
)
def test_active_hours(span, inside, outside):
    hours = ActiveHours.parse(span)
    assert [hours.include(int(60 * hour)) for hour in inside + outside] == [True] * len(inside) + [False] * len(outside)


@pytest.mark.parametrize("span", ["", "22:00", "25:00-07:00", "24:30-1", "7-7", "24:00-00:00", "10pm-7am"])
def test_a_bad_span_shows_a_good_one(span):
    with pytest.raises(ValueError, match="22:00-07:00"):
        ActiveHours.parse(span)


def test_the_duty_cycle_is_the_share_of_time_at_work():
    assert [rest_after(2, share) for share in (1, 0.5, 0.25)] == [0, 2, 6]
