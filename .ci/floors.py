"""Prints the oldest release that pyproject.toml allows of each dependency, and the tests' tools, for pip."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# PyTorch's old CPU builds are not on PyPI, and its CUDA builds take gigabytes.
AS_TESTED = {"torch", "pytest", "pytest-timeout", "pytest-xdist"}

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
for requirement in [*project["dependencies"], *project["optional-dependencies"]["lightning"]]:
    name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name not in AS_TESTED:
        print(f"{name}=={floor}")
for line in (ROOT / "constraints.txt").read_text().splitlines():
    if line.split("==")[0] in AS_TESTED:
        print(line)
print("accelerate")
