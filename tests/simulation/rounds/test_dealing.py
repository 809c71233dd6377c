"""The organiser's data, dealt to real peers."""

from collections import Counter

import numpy as np
import pytest

from support import lines_with, wait_until
from support.tasks import chat_task
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.objectives import objective_of
from swarmpulse.schemas.checks import Check
from swarmpulse.swarm.rounds.chain.chain import Chain
from swarmpulse.swarm.rounds.dealing import spans


def test_peers_get_disjoint_data_and_what_a_visitor_took_is_dealt_again(coordinate, volunteer, join, tmp_path):
    coordinator = coordinate(task=chat_task(tmp_path, chats=900))
    assert str(tmp_path) not in coordinator._context.spec.model_dump_json()
    (tmp_path / "chats.jsonl").unlink()
    with join(coordinator, client_mode=True) as visitor:
        visitor.optimizer(Blueprint(visitor.spec.task).base())
        sync = visitor.shared_model.sync
        assert wait_until(lambda: np.size(sync.dealt_samples(objective_of(visitor.spec.task).unpack).take(8)) > 1)
    coordinator.pause()
    peers = [volunteer(coordinator, batch_size=size) for size in (1, 4)]
    checker = coordinator._refresh._keeper._checker
    # What a newcomer computes beyond its half of a step is dealt again too, so three good checks prove both first.
    for each in peers * 3:
        checker._answers.put((each.peer.id, Check(witnessed=True, alignment=None)))
    assert wait_until(lambda: checker.trust.proven == {each.peer.id for each in peers})
    coordinator.resume()
    coordinator.stop(at_step=20)
    assert [each.wait() for each in peers] and coordinator.wait(60)
    seen = Counter(peers[0].seen + peers[1].seen)
    assert all(each.seen for each in peers) and max(seen.values()) == 1
    status, returned = coordinator.status(), Chain.load(coordinator.state_dir / "steps").returned
    assert status.passes * 900 == pytest.approx(sum(peer.samples_accepted for peer in status.peers))
    assert returned[0][0] == 0 and returned[0][1] >= 16
    assert not list(tmp_path.glob("state/**/dealt"))


def test_a_restart_goes_on_with_the_pass_and_needs_no_files(coordinate, volunteer, tmp_path, log):
    task = chat_task(tmp_path, chats=200)
    with coordinate(task=task, max_steps=5) as coordinator:
        first = volunteer(coordinator)
        assert first.wait() and coordinator.wait(60)
    done = spans.count(Chain.load(coordinator.state_dir / "steps").returned)
    chat_task(tmp_path, chats=3)
    again = coordinate(task=task)
    assert lines_with(log, "keeps the data as it was")
    again.extend(max_steps=30)
    second = volunteer(again)
    assert second.wait() and again.wait(60) and again.status().passes > 2
    assert sorted(first.seen[:done] + second.seen[: 200 - done]) == list(range(200))
    laps = [second.seen[200 - done :][start : start + 50] for start in (0, 200)]
    assert laps[0] != laps[1]


def test_a_standby_has_the_data_and_deals_on(coordinate, stand_by, volunteer, tmp_path):
    owner = coordinate(task=chat_task(tmp_path))
    standby = stand_by(*owner.addresses)
    owner.add_standby(standby.id)
    early = volunteer(owner)
    wait_until(lambda: (standby.status().passes or 0) > 1)
    early.close()
    owner.close()
    passes = standby.status().passes
    late = volunteer(standby)
    wait_until(lambda: standby.status().passes > passes + 2)
    assert set(late.seen) == set(range(60))


def test_the_built_in_text_is_dealt_too(coordinate, volunteer):
    coordinator = coordinate(
        task={"sync": {"method": "sparse"}, "sequence_length": 16, "target_batch_size": 8}, max_steps=2
    )
    assert volunteer(coordinator).wait() and coordinator.wait(60)
    assert 0 < coordinator.status().passes < 0.01


def test_a_peer_that_gets_no_data_still_follows_the_run_to_its_end(coordinate, volunteer, tmp_path):
    coordinator = coordinate(task=chat_task(tmp_path))
    starved = volunteer(coordinator)
    starved.trainer._data._can_deal = lambda: False
    coordinator.stop(at_step=starved.trainer._optimizer.local_epoch + 6)
    assert volunteer(coordinator).wait() == starved.wait() == "stopped by the organiser"
