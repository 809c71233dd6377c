"""Whole runs with faults, held to the invariants. `campaign.py` runs many more."""

import os
import subprocess
import sys

import pytest

from support import ROOT
from support.simulation import invariants
from support.simulation.invariants import Broken
from support.simulation.plan import Plan
from support.simulation.swarm import swarm_of
from swarmpulse.peers.peer.participant import Participant
from swarmpulse.swarm.rounds.checks.screen import Screen
from swarmpulse.swarm.rounds.coordinator.planner import RoundPlanner
from swarmpulse.swarm.rounds.peer import assigned_data, uploader
from swarmpulse.swarm.rounds.peer.sync import SparseSync
from swarmpulse.swarm.sync.work_account import WorkAccount

SHORT = Plan(step_time=10, peers=2, calm_steps=2)
SLOW_AND_DEALT = Plan(step_time=300, dealt=True, step_samples=240, batches_a_step=80, report_period=30, calm_steps=1)


@pytest.fixture
def world():
    """Each run makes its own."""


@pytest.fixture
def run(tmp_path_factory):
    def run(plan):
        with swarm_of(plan, tmp_path_factory.mktemp("swarm")) as swarm:
            try:
                swarm.run()
            except Broken:
                print(*swarm.log[-200:], sep="\n", file=sys.stderr)
                raise
            swarm.last_status = swarm.status()
        return swarm

    return run


@pytest.mark.parametrize(
    "plan",
    [
        Plan(1, step_time=1, peers=1, dealt=True, bursts=1),
        Plan(2, step_time=30, peers=3, spread=1000, step_samples=500, standby=True, bursts=1, calm_steps=2),
        Plan(3, step_time=60, peers=3, spread=10, dealt=True, public_share=0.5, bursts=1, calm_steps=2),
        pytest.param(Plan(4, step_time=3600, peers=2, report_period=120, calm_steps=1), marks=pytest.mark.slow),
        pytest.param(Plan(5, step_time=20, peers=50, step_samples=400, calm_steps=1), marks=pytest.mark.slow),
    ],
    ids=lambda plan: f"{plan.peers} peers, {plan.step_time} s",
)
def test_the_invariants_hold(run, plan):
    assert bool(run(plan).fault_counts) == bool(plan.bursts)


def test_a_seed_replays_exactly_and_another_does_not(run):
    first, again, other = (run(Plan(seed, step_time=10, peers=1, calm_steps=1, bursts=1)) for seed in (1, 1, 2))
    assert first.log == [line.replace(str(again.folder), str(first.folder)) for line in again.log]
    assert first.digest == again.digest != other.digest


@pytest.mark.slow
def test_the_campaign_replays_a_seed_in_another_process():
    def last_lines(*flags):
        command = [sys.executable, ROOT / "tests/simulation/campaign.py", *flags, "--set", "bursts=1", "peers=2"]
        environment = os.environ | {"PYTHONHASHSEED": "random"}
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.splitlines()

    (line, summary), replayed = last_lines("--faults=1", "--first_seed=7", "--jobs=1"), last_lines("--seed=7")[-1]
    assert line.split(", ")[-2:] == replayed.split(", ")[-2:] and summary.startswith("1 runs")


@pytest.mark.slow
def test_slow_steps_on_dealt_data_keep_all_their_work(run):
    status = run(SLOW_AND_DEALT).last_status
    assert status.samples_accepted >= status.samples_total - 2 * SLOW_AND_DEALT.peers


def test_it_finds_that_an_update_names_only_16_spans(run, monkeypatch):
    """So it was in a release, whose peers also asked for ten seconds of data at a time, however long the step."""
    pack = uploader.pack_update
    monkeypatch.setattr(uploader, "pack_update", lambda sent, *rest: pack(sent._replace(spans=sent.spans[:16]), *rest))
    monkeypatch.setattr(assigned_data, "_SHARE_OF_UNSENT", 10**9)
    with pytest.raises(Broken, match=r"dealt_again.* dropped"):
        run(SLOW_AND_DEALT)


def leak(planner, *arguments, hear=RoundPlanner.hear, **options):
    vars(planner).setdefault("leak", []).extend(range(1000))
    hear(planner, *arguments, **options)


def miscount(account, samples, compute=WorkAccount.compute):
    compute(account, samples + 1)


def fall_back(sync, samples, take=SparseSync._take_batch):
    link = sync._replica.link
    take(sync, samples)
    if link.step.step == 1 != sync._replica.link.step.step:
        sync.pause(alone=True)
        sync._replica.link = link._replace(step=link.step.model_copy(update={"step": 0}))


@pytest.mark.parametrize(
    ("owner", "name", "faulty", "finding"),
    [
        (WorkAccount, "compute", miscount, "accounted for|dropped"),
        (Screen, "fault_of", lambda *_: "zeros", "has left out"),
        (SparseSync, "_take_batch", fall_back, "fell from step"),
        (SparseSync, "finalize", lambda *_: True, "ended with other weights"),
        (Participant, "_find_halt", lambda *_: None, "obey the stop"),
        (RoundPlanner, "hear", leak, "holds .* objects"),
    ],
)
def test_each_invariant_can_fail(run, monkeypatch, owner, name, faulty, finding):
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(Broken, match=finding):
        run(SHORT)


@pytest.mark.slow
def test_memory_levels_off(tmp_path):
    with swarm_of(Plan(step_time=20, peers=2, step_samples=16, batches_a_step=1), tmp_path) as swarm:
        swarm.start()
        held = []
        for _ in range(2):
            swarm.train(100)
            held.append([invariants.objects_held(host) for host in swarm.hosts])
    assert all(later < 1.05 * earlier for earlier, later in zip(*held, strict=True))
