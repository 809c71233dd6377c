import pytest

from support import make_spec, make_status, peer_id
from swarmpulse.schemas.status import OpenRound, PeerStatus
from swarmpulse.schemas.task import SyncChoice, Task
from swarmpulse.swarm.metrics.bottleneck import with_bottleneck

SPARSE = make_spec(task=Task(sync=SyncChoice(method="sparse")))
NAMES = ["ada", "bo", "cy"]


def sentence(spec, *splits, activities=(None,) * 3, **fields):
    shares = ("computing_share", "waiting_share", "transferring_share")
    peers = [
        PeerStatus(
            id=peer_id(n),
            name=NAMES[n],
            state="training",
            failed_rounds=0,
            activity=activities[n],
            **dict(zip(shares, split, strict=True)),
        )
        for n, split in enumerate(splits)
    ]
    return with_bottleneck(make_status(**{"step": 4, "peers": peers} | fields), spec).bottleneck


@pytest.mark.parametrize(
    ("spec", "splits", "limit"),
    [
        (SPARSE, [(0.9, 0.05, 0.05), (0.45, 0.05, 0)], "compute limits the run: peers compute 90% of the time"),
        (SPARSE, [(0.3, 0.1, 0.6), (0.3, 0.1, 0.6)], "links limit the run: peers transfer 60% of the time"),
        (SPARSE, [(0.5, 0.5, 0), (0.2, 0, 0.8)], "the link of bo limits the run"),
        (SPARSE, [(0.2, 0.8, 0), (1, 0, 0)], "the coordinator and its link limit the run"),
        (
            None,
            [(0.3, 0.7, 0), (0.9, 0.1, 0), (0.3, 0.7, 0)],
            "bo limits the run: the others wait 70% of the time for its batches",
        ),
        (None, [(0.3, 0.6, 0.1), (0.3, 0.1, 0.6)], "bo limits the run: the others wait 60% of the time for its link"),
        (None, [(0.2, 0.7, 0.1), (0.3, 0.6, 0.1)], "matchmaking limits the run"),
        (None, [(0.2, 0.1, 0.7), (0.2, 0.1, 0.7)], "links limit the run"),
    ],
)
def test_what_limits_the_run(spec, splits, limit):
    assert f", and {limit}" in sentence(spec, *splits)


def test_what_the_step_waits_for():
    unknown = [(None,) * 3] * 2
    assert sentence(SPARSE, *unknown, open_round=OpenRound(missing=1200)) == "Step 5 waits for 1,200 more samples."
    late = OpenRound(awaited=[peer_id(1)], awaited_count=1)
    assert sentence(SPARSE, *unknown, open_round=late) == "Step 5 waits for the update of bo."
    assert sentence(SPARSE, *unknown, open_round=OpenRound()) == "Step 5 waits for the coordinator to close it."
    assert sentence(SPARSE, *unknown, coordinator_alive=False) == "Step 5 waits for a coordinator."
    assert sentence(None, *unknown, activities=["waiting", "computing"]) == "Step 5 waits for bo to finish a batch."
    assert sentence(None) == "Step 5 waits for a peer to join."
    resting = PeerStatus(id=peer_id(0), name="ada", state="paused", pause_reason="on battery")
    assert sentence(None, peers=[resting]) == "Step 5 waits for ada to end a rest (on battery)."
    assert sentence(None, *unknown, state="stopped") is None


def test_neither_a_peer_that_only_reports_nor_a_liar_is_heard():
    def peer(number, computing, **fields):
        shares = {"computing_share": computing, "waiting_share": 1 - computing}
        return PeerStatus(id=peer_id(number), state="training", **shares, **{"samples_per_second": 1.0} | fields)

    averaging = [peer(number, 0.2, failed_rounds=0) for number in (0, 1)]
    assert "matchmaking limits" in sentence(None, peers=[*averaging, peer(2, 1.0)])
    liar = peer(2, 0.0, samples_per_second=1e9, flags=["speed_outlier"])
    assert "compute limits" in sentence(None, peers=[peer(0, 0.9), peer(1, 0.9), liar])
