"""Every test here runs in the simulation, with the same fixtures as on real nodes."""

import os
from contextlib import ExitStack, closing

import pytest
from loguru import logger

from support.simulation.commands import SimulatedMachine
from support.simulation.outside import simulated


@pytest.fixture(autouse=True)
def world(tmp_path):
    with simulated(tmp_path, seed=int(os.environ.get("SEED", 0))) as world:
        yield world


@pytest.fixture
def stack(world):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def machine(world, tmp_path, monkeypatch):
    with closing(SimulatedMachine(world, tmp_path, monkeypatch)) as machine:
        yield machine


@pytest.fixture
def log(world):
    """Of the test's own process."""
    lines = []
    sink = logger.add(
        lambda line: lines.append(line.record["message"]),
        level="INFO",
        filter=lambda _: "stderr" not in world.process.local,
    )
    yield lines
    logger.remove(sink)
