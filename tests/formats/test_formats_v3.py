"""What version 3 added must open for ever: a run with a key, its optimizer's state, and an open step.

The run trains `support.sparse.Net(width=8)`. Its identity is a throwaway.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support import wait_until
from support.formats import unpack
from support.sparse import Net, kept, same_bits
from swarmpulse.swarm.rounds.chain.tensors import digest_of_values

V3 = Path(__file__).parent / "v3"
FACTS = json.loads((V3 / "facts.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return unpack(V3, tmp_path / "run")


def test_it_resumes_with_its_key_its_optimizer_and_its_open_step(folder, coordinate, join):
    coordinator = coordinate()
    assert coordinator.addresses[0].endswith(f"/key/{FACTS['key']}")
    rule = coordinator._refresh._keeper._maker.rule
    assert digest_of_values(rule.state.values()) == FACTS["optimizer"]
    assert join(coordinator).optimizer(model := Net(seed=1, width=8)).local_epoch == FACTS["step"]
    assert same_bits(model, kept(V3, "latest")) and coordinator.status().samples_pending == FACTS["pending"]
    coordinator.tune(target_batch_size=FACTS["pending"])
    wait_until(lambda: coordinator.status().samples_accepted == FACTS["accepted"] + FACTS["pending"])


def test_a_release_that_knows_no_keys_cannot_open_it(folder, coordinate):
    coordinate("new").close()
    for path in folder, folder.with_name("new"):
        with closing(sqlite3.connect(path / "run.db")) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (3,)
