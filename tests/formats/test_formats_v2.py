"""What version 2 added must open for ever: a sparse run of `support.sparse.Net(width=8)`."""

import json
from pathlib import Path

import pytest

from support.formats import unpack
from support.sparse import Net, kept, same_bits
from support.vectors import decoded
from swarmpulse import ConfigError
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.updates import unpack_update

V2 = Path(__file__).parent / "v2"
FACTS = json.loads((V2 / "facts.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return unpack(V2, tmp_path / "run")


def test_a_sparse_run_resumes_with_its_weights_and_credit(folder, coordinate, join):
    coordinator = coordinate()
    assert "/key/" not in coordinator.join_line
    model = Net(seed=1, width=8)
    assert join(coordinator).optimizer(model).local_epoch == FACTS["step"]
    assert same_bits(model, kept(V2, "latest"))
    assert {peer.id: peer.samples_accepted for peer in coordinator.status().peers}.items() >= FACTS["accepted"].items()


def test_an_update_decodes_to_the_same_values(folder):
    info = Chain.load(folder / "steps").info
    signer, _, update = unpack_update((V2 / "update").read_bytes(), info)
    vector = decoded(update_codec(info.parameters), update.gradients, info.size)
    assert (signer, update.samples, vector.tolist()) == tuple(FACTS["update"])


def test_a_damaged_head_is_set_aside_and_made_anew(folder, coordinate, join):
    (folder / "steps/head.json").write_text(content := '{"format": 1, "he')
    assert join(coordinate()).optimizer(Net(seed=1, width=8)).local_epoch == FACTS["step"]
    assert (folder / "steps/damaged/head.json").read_text() == content


def test_a_newer_head_is_named_and_never_overwritten(folder, coordinate):
    (folder / "steps/head.json").write_text(content := '{"format": 99}')
    with pytest.raises(ConfigError, match=r"head\.json .*Upgrade"):
        coordinate()
    assert (folder / "steps/head.json").read_text() == content
