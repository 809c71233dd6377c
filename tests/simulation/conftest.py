"""Every test here runs in the simulation, with the same fixtures as on real nodes."""

import os
from contextlib import ExitStack

import pytest

from support.simulation.outside import simulated


@pytest.fixture(autouse=True)
def world(tmp_path):
    with simulated(tmp_path, seed=int(os.environ.get("SEED", 0))) as world:
        yield world


@pytest.fixture
def stack(world):
    with ExitStack() as stack:
        yield stack
