"""Spot checks, from a peer's batch to the coordinator's verdict, without a network."""

import copy
import random

import pytest
import torch

from support import INSTANCE, make_spec
from support.vectors import as_update
from swarmpulse.peers.training.data.corpus import prepare_corpus
from swarmpulse.peers.training.data.files import find_splits
from swarmpulse.peers.training.models.adapters import shared_part
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.objectives import read_task_data
from swarmpulse.peers.training.objectives.sft import NextToken
from swarmpulse.peers.training.objectives.token_rows import unpack_rows
from swarmpulse.peers.training.objectives.witness import InputGradients
from swarmpulse.peers.training.recomputation import Recomputation
from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.chain import MAX_SPANS, Start
from swarmpulse.schemas.task import Task
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.chain.chain import Chain, begin_chain, describe_model
from swarmpulse.swarm.rounds.chain.files import blobs_in, shards_of
from swarmpulse.swarm.rounds.chain.tensors import split_model
from swarmpulse.swarm.rounds.checks.candidates import Candidates
from swarmpulse.swarm.rounds.checks.trust import Trust
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.coordinator.open_step import Arrival, OpenStep
from swarmpulse.swarm.rounds.dealing.dealer import locate
from swarmpulse.swarm.rounds.peer.error_buffer import ErrorBuffer
from swarmpulse.swarm.rounds.updates import pack_update

PEER = Identity()
WITH_DROPOUT = {"config": {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4}}
PLAIN = {
    "config": {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
    }
}
WITH_ADAPTERS = PLAIN | {"lora": {"rank": 32}}


class Run:
    def __init__(self, folder, model):
        fields = {"sequence_length": 32, "target_batch_size": 4, "optimizer": {"learning_rate": 0.01}}
        task = Task.model_validate({"model": model, "sync": {"method": "sparse"}, **fields})
        blueprint, store = Blueprint(task), blobs_in(folder)
        start = Start(
            corpus=prepare_corpus(read_task_data(task, find_splits([]), blueprint.tokenizer, 257), task, store)
        )
        self.spec = make_spec(task=task, start=start)
        self.model = blueprint.with_adapters(blueprint.base())
        self.checker = Recomputation(self.spec, folder, copy.deepcopy(self.model))
        shared = shared_part(self.model, task.model)
        parts = split_model(shared, (each for each in shared.parameters() if each.requires_grad))
        info = describe_model(store, parts, {}, "0" * 64).model_copy(update={"start": start})
        begin_chain(folder, PEER, INSTANCE, parts, info, 0.0)
        self.chain, self.trained = Chain.load(folder), [each.tensor for each in parts.trained]
        self.inputs, self.position = InputGradients(self.model.train()), 0
        self.candidates = Candidates(trust := Trust(recomputes=True), random.Random(0))
        self.trust = trust
        self.step = OpenStep(self.chain, task, INSTANCE, trust, self.candidates)

    def update(self, *, factor=1, shift=0, half=False):
        """`shift` has it train on other sequences than it names."""
        positions = range(self.position, self.position + 4)
        self.position += 4
        shards = shards_of(self.chain.store, self.chain.info)
        places = [locate(self.spec.corpus, self.spec.task.seed, each + shift) for each in positions]
        rows = [torch.tensor(unpack_rows(self.chain.store.get(shards[shard]), 32)[row]) for shard, row in places]
        torch.nn.utils.vector_to_parameters(self.chain.vector.clone(), self.trained)
        self.model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            loss = NextToken(Task()).loss(self.model, torch.stack(rows).numpy(), torch.device("cpu"))
        loss.backward()
        signs = dict(zip(positions, self.inputs.take_signs(positions), strict=True))
        for each in self.trained:
            each.grad *= factor
        (buffer := ErrorBuffer(self.trained, update_codec(self.chain.info.parameters))).add(
            4, self.chain.link, torch.zeros(0), signs
        )
        return buffer.take()

    def send(self, update, **circumstances):
        return self.step.add(Arrival(pack_update(update, PEER, INSTANCE), 0.0, **circumstances)).counted

    def checks(self, steps, **how):
        """Each is made when the chain has moved on."""
        for _ in range(steps):
            self.send(self.update(**how))
            self.step.close(PEER, 0.0)
            yield self.checker.check(self.candidates.take(self.chain.head.step), self.chain.head)


@pytest.mark.parametrize("model", [PLAIN, WITH_DROPOUT, WITH_ADAPTERS])
def test_honest_work_passes_and_other_work_does_not(tmp_path, model):
    run = Run(tmp_path, model)
    honest = [*run.checks(20), *run.checks(16, half=True)]
    assert all(each.witnessed for each in honest) and sum(each.alignment for each in honest[-8:]) > 50
    assert sum(each.witnessed for each in run.checks(8, shift=1000)) <= 3
    flipped = list(run.checks(8, factor=-1e-3))
    assert all(each.witnessed for each in flipped) and sum(each.alignment for each in flipped) < -50


def test_only_fresh_sequences_of_a_peers_own_hand_count(tmp_path):
    run = Run(tmp_path, PLAIN)
    first = run.update()
    assert run.send(first._replace(samples=10**6), assigned_to_others=((3, 4),)) == 3
    for update in first._replace(spans=((0, 3),)), run.update()._replace(witnesses=[]):
        with pytest.raises(Rejected, match="undealt"):
            run.send(update)
    with pytest.raises(Rejected, match="copied"):
        run.send(run.update()._replace(gradients=first.gradients))
    assert run.step.returned == ((0, 3),)


def test_an_update_of_few_entries_does_not_escape_the_alignment(tmp_path):
    run = Run(tmp_path, PLAIN)
    run.send(run.update())
    (values := torch.zeros(run.chain.info.size))[-9:] = 1
    sample = run.candidates.take(0)._replace(gradients=as_update(values))
    assert abs(run.checker.check(sample, run.chain.head).alignment) <= 3


def test_a_witness_from_the_future_fails_and_a_pruned_step_is_no_ones_fault(tmp_path):
    run = Run(tmp_path, PLAIN)
    run.send(run.update())
    sample = run.candidates.take(0)
    assert not run.checker.check(sample._replace(step=9), run.chain.head).witnessed
    run.chain.store.remove(run.chain.head.snapshot)
    assert run.checker.check(sample, run.chain.head) is None


@pytest.mark.parametrize(("factor", "fault"), [(2.0**16, "outsized"), (2.0**-16, "undersized")])
def test_recomputing_tells_which_of_two_peers_has_the_wrong_size(tmp_path, factor, fault):
    def send(peer, **how):
        try:
            return run.step.add(Arrival(pack_update(run.update(**how), peer, INSTANCE), 0.0)).reason
        except Rejected as error:
            return error.reason

    run, second = Run(tmp_path, PLAIN), Identity()
    assert (send(PEER, factor=factor), send(second)) == ("accepted", "accepted") and run.step.norm_warning
    run.step.close(PEER, 0.0)
    run.trust.checked(PEER.id, run.checker.check(run.candidates.take(1), run.chain.head))
    for _ in range(4):
        assert (send(PEER, factor=factor), send(second)) == (fault, "accepted") and run.step.norm_warning is None
    assert run.trust.left_out == {PEER.id: fault}
    assert all(taken.scale > 0.3 for taken, _ in run.chain.journal.after(run.chain.link.step))


def test_an_update_of_many_spans_counts_whole(tmp_path):
    run = Run(tmp_path, PLAIN)
    run.step.follow(10**4, run.spec.optimizer)
    buffer = ErrorBuffer(run.trained, update_codec(run.chain.info.parameters))
    for each in run.trained:
        each.grad = torch.randn_like(each)
    far = MAX_COUNT - 10**4  # the longest numbers
    while not buffer.is_full:
        buffer.add(1, run.chain.link, torch.zeros(0), {far + 2 * buffer.pending_samples: bytes(16)})
    last_batch = range(far + 4000, far + 4000 + MAX_SPANS - 2, 2)
    buffer.add(len(last_batch), run.chain.link, torch.zeros(0), dict.fromkeys(last_batch, bytes(16)))
    assert run.send(buffer.take()) == MAX_SPANS
