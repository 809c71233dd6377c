"""Sanitising text that is pasted or comes from other nodes, so that it cannot control a terminal or hide content."""

import re
import unicodedata

# Format characters that reorder the text around them. Joiners stay: scripts and emoji need them.
_BIDI_CONTROLS = frozenset("\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")

# Colour codes match raw, as pagers and logs spell them, and without the escape character, which a paste may drop.
_ESCAPE = r"(?:\x1b|\^\[|\\x1b|\\033|#033|\\e|\\u001b|\u241b|\ufffd)"
_COLOUR_CODES = re.compile(rf"{_ESCAPE}(?:\[[0-9;:?]{{0,32}}[A-Za-z]|\(B)|\[[0-9][0-9;:]{{0,32}}m")
_LINKS = re.compile(r"\x1b\]8;[^\x07\x1b]{0,2048}(?:\x07|\x1b\\)")
_BLANKS = frozenset("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")  # invisible, whatever their category
_UNUSUAL = re.compile(r"[^\s -~]")


def visible(text: str) -> str:
    """The visible part of a pasted text: no colour codes, terminal links or invisible characters."""
    plain = _COLOUR_CODES.sub("", _LINKS.sub("", text))
    return _UNUSUAL.sub(lambda found: "" if _is_invisible(found[0]) else found[0], plain)


def _is_invisible(char: str) -> bool:
    is_variation_selector = "\ufe00" <= char <= "\ufe0f"
    return unicodedata.category(char) in ("Cc", "Cf") or char in _BLANKS or is_variation_selector


def printable(text: str) -> str:
    """Replace whatever could move a cursor, start a line or reorder text, so that a stranger's text stays text."""
    if text.isprintable():
        return text
    return "".join(
        "\ufffd" if char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in text
    )
