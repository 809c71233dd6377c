"""The rows of a CSV or TSV file. Every cell stays text, "007" and "NA" too."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from swarmpulse.peers.training.data.columns import is_header

_MOST_TITLE_LINES = 20


class _Layout(NamedTuple):
    header: str
    title_lines: int
    separator: str

    def reader(self, lines: Iterable[str], *, strict: bool) -> Any:
        is_spaced = f"{self.separator} " in self.header
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=is_spaced, strict=strict)

    def cells(self, line: str) -> list[str]:
        """The line's cells that are not empty."""
        return [cell for cell in next(self.reader([line.strip()], strict=False), []) if cell.strip()]


def read_table(lines: Iterator[str], suffix: str, text_field: str | None) -> Iterator[object]:
    """Yields each row as a dict, by the header's column names. Raises `ValueError`."""
    head = list(itertools.islice(lines, _MOST_TITLE_LINES + 1))
    layout = _layout(head, "\t,;" if suffix == ".tsv" else ",;\t", text_field)
    reader = layout.reader(itertools.chain(head[layout.title_lines :], lines), strict=True)
    header: list[str] = []
    line = layout.title_lines + 1
    try:
        for cells in reader:
            if not header:
                header = _unique_names(cells) if "".join(cells).strip() else []
            elif len(cells) > len(header):
                raise ValueError(f"line {line:,} has more cells than {layout.header!r:.80}, which must be the header.")
            elif cells:
                yield dict(itertools.zip_longest(header, cells))
            line = layout.title_lines + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"a cell in line {line:,} begins with a quote mark, and does not end with the next. Put that cell in quote "
            "marks and double those inside it, or use JSON Lines."
        ) from None


def _layout(head: list[str], separators: str, text_field: str | None) -> _Layout:
    """Finds the header: the line with most cells that names a row type's columns below titles, or else the first."""
    layouts = [_Layout(line.strip(), number, max(separators, key=line.count)) for number, line in enumerate(head)]
    known = [each for each in layouts if is_header(each.cells(each.header), text_field) and _follows_titles(each, head)]
    first = next((each for each in layouts if each.header), _Layout("", 0, separators[0]))
    return max(known, key=lambda each: len(each.cells(each.header)), default=first)


def _follows_titles(layout: _Layout, head: list[str]) -> bool:
    """Whether only titles precede the header: one-cell lines, or any up to a blank line, with no quote left open."""
    above = head[: layout.title_lines]
    if not above or any(line.count('"') % 2 for line in above):
        return not above
    sizes = [len(layout.cells(line)) for line in above]
    return sizes[-1] == 0 or max(sizes) == 1 < len(layout.cells(layout.header))


def _unique_names(names: list[str]) -> list[str]:
    """Makes column names unique, by adding its index to each repeat of a name."""
    first = {name: place for place, name in reversed(list(enumerate(names)))}
    return [name if first[name] == place else f"{name}.{place}" for place, name in enumerate(names)]
