"""Describes to the user how each data file was read: its row types, its unused columns and its split."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from swarmpulse.peers.training.data.files import Splits
from swarmpulse.peers.training.data.findings import Findings
from swarmpulse.schemas.text import printable

_NAMED = 4
_REMARKS = {
    "rated answer": ", those marked as good",
    "preference pair": ", of which only the chosen answer is learnt",
    "message": ", joined into chats",
    "message tree": ", each as one chat along its best replies",
}


def describe_files(findings: Findings, files: Splits) -> list[str]:
    """One line for all files that have the same row types, columns and use."""
    held_out = set(map(str, files.validation))
    alike = defaultdict(list)
    for name, types in findings.row_types.items():
        alike[name in held_out, tuple(sorted(types)), tuple(findings.unused_columns.get(name, ()))].append(name)
    lines = []
    for (is_held_out, _, unused), names in sorted(alike.items(), key=lambda each: each[0][0]):
        counts = sum((findings.row_types[name] for name in names), Counter[str]())
        rows = (
            "; ".join(f"{kind} ({count:,}{_REMARKS.get(kind, '')})" for kind, count in counts.items())
            or "no usable row"
        )
        ignored = f". Not used: the column{'s' * (len(unused) > 1)} {', '.join(unused):.200}" if unused else ""
        lines.append(f"{_listed(names)}: {rows}{', held out' * is_held_out}{ignored}")
    if files.test:
        lines.append(f"{_listed(list(map(str, files.test)))}: left alone, by the name of the split")
    return list(map(printable, lines))


def _listed(names: list[str]) -> str:
    shown = [os.path.relpath(name) if Path(name).is_relative_to(Path.cwd()) else name for name in names[:_NAMED]]
    return ", ".join(shown) + f" and {len(names) - _NAMED:,} more files" * (len(names) > _NAMED)
