"""Parameter groups in a sparse run."""

import pytest
import torch

from support.vectors import decoded
from swarmpulse import ConfigError
from swarmpulse.schemas.task import OptimizerChoice
from swarmpulse.swarm.rounds.chain.group_settings import describe_trained, own_settings, wishes_in
from swarmpulse.swarm.rounds.chain.tensors import join_values, split_model
from swarmpulse.swarm.rounds.codecs.top_k import Entries
from swarmpulse.swarm.rounds.optimizers.step_rule import StepRule

CHOICE = OptimizerChoice(learning_rate=0.01, weight_decay=0.5, max_grad_norm=1e9)
MODEL = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3), torch.nn.Linear(3, 1, bias=False))
BODY, BIAS, NORM, SHIFT, HEAD = MODEL.parameters()
TRAINED = split_model(MODEL, MODEL.parameters()).trained


def groups(matrices=None, vectors=None, head=None):
    tensors = [BODY], [BIAS, NORM, SHIFT], [HEAD]
    return [{"params": each, **(own or {})} for each, own in zip(tensors, (matrices, vectors, head), strict=True)]


def described(of_run):
    return [describe_trained(each, own_settings(of_run), CHOICE.learning_rate) for each in TRAINED]


@pytest.mark.parametrize("of_run", [groups(), groups({"lr": 0.1}, {"weight_decay": 2}, {"lr": 0, "weight_decay": 0})])
def test_the_coordinator_steps_as_adamw_does_with_those_groups(of_run):
    copies = {each: each.detach().clone().requires_grad_() for each in MODEL.parameters()}
    defaults = [{}, {"weight_decay": 0}, {}]
    same = [
        default | each | {"params": [copies[one] for one in each["params"]]}
        for default, each in zip(defaults, of_run, strict=True)
    ]
    reference = torch.optim.AdamW(same, lr=0.01, weight_decay=0.5, betas=(0.0, 0.99))
    weights = join_values(list(copies))
    rule = StepRule(described(of_run), CHOICE)
    for step in range(3):
        for each in copies.values():
            each.grad = torch.randn_like(each)
        rule.add_scaled(
            [Entries(torch.arange(len(weights)), join_values([each.grad for each in copies.values()]))], 1, 1
        )
        weights += decoded(rule.step_codec, rule.close_step(weights, step), len(weights))
        reference.step()
    assert torch.allclose(weights + rule.unpublished, join_values(list(copies.values())), atol=1e-6)


@pytest.mark.parametrize(
    ("of_run", "of_peer", "wishes"),
    [
        (groups(), groups(), {}),
        (groups(), groups(*[{"lr": 2e-5}] * 3), {"learning_rate": 2e-5}),
        (groups(), groups({"weight_decay": 0.1}, {"weight_decay": 0}, {"weight_decay": 0.1}), {"weight_decay": 0.1}),
        (groups(head={"lr": 0.1}), groups(head={"lr": 0.1}), {}),
        (groups(head={"lr": 0.1}), groups({"lr": 0.02}, {"lr": 0.02}, {"lr": 0.1}), {"learning_rate": 0.02}),
    ],
)
def test_a_peers_groups_may_say_what_the_runs_do(of_run, of_peer, wishes):
    assert wishes_in(own_settings(of_peer), TRAINED, described(of_run), CHOICE) == pytest.approx(wishes)
    tuned = CHOICE.model_copy(update={"learning_rate": 5.0})
    assert wishes_in(own_settings(of_peer), TRAINED, described(of_run), tuned) == pytest.approx(wishes)


@pytest.mark.parametrize(
    ("of_peer", "problem"),
    [
        (groups(head={"lr": 0.1}), "2.weight the lr 0.1, and the run gives it 0.01"),
        (groups(head={"weight_decay": 0}), "2.weight the weight_decay 0, and the run gives it 0.5"),
        (groups(head={"betas": (0.5, 0.5)}), r"Remove \['betas'\]"),
        (groups(head={"lr": "high"}), "a number from 0 to 10"),
    ],
)
def test_any_others_are_refused(of_peer, problem):
    with pytest.raises(ConfigError, match=problem):
        wishes_in(own_settings(of_peer), TRAINED, described(groups()), CHOICE)
