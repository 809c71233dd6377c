"""A stranger's text stays text."""

import unicodedata

# Format characters that reorder the text around them. Joiners stay: scripts and emoji need them.
_BIDI_CONTROLS = frozenset("\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Replace whatever could move a cursor, start a line or reorder text, so that a stranger's text stays text."""
    if text.isprintable():
        return text
    return "".join(
        "\ufffd" if char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") else char
        for char in text
    )
