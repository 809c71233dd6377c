from datetime import timedelta

import pytest

from swarmpulse.schemas.durations import MINUTES, SECONDS, format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("2d", 172800),
        (" 1H 30Min ", 5400),
        ("1.5h", 5400),
        ("250ms", 0.25),
        ("4:00", 240),
        ("4:00:00", 14400),
        ("1-12", 129600),
        ("1-0:30", 88200),
        ("1-0:0:5", 86405),
        (timedelta(minutes=2), 120),
    ],
)
def test_written_forms(text, seconds):
    assert parse_duration(text, MINUTES) == parse_duration(text, SECONDS) == seconds


@pytest.mark.parametrize("bare", [30, 30.0, "30"])
def test_a_bare_number_takes_the_settings_unit(bare):
    assert (parse_duration(bare, MINUTES), parse_duration(bare, SECONDS)) == (1800, 30)


@pytest.mark.parametrize(
    "bad", ["", "4x", "h", "-5s", "1h30", "nan", "1:2:3:4", "9" * 5000, True, -1, float("nan"), []]
)
def test_anything_else_is_refused_with_examples(bad):
    with pytest.raises(ValueError, match="1h30m"):
        parse_duration(bad, SECONDS)


def test_formatting_keeps_two_units():
    assert [format_duration(each) for each in (-3, 45, 185, 9000, 129600)] == ["0s", "45s", "3m05s", "2h30m", "1d12h"]
