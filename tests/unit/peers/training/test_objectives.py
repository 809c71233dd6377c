"""What every `Objective` must do."""

from typing import get_args

import pytest
import torch

from support.data import chat, reading_of
from swarmpulse import SwarmpulseError
from swarmpulse.peers.training.models.blueprint import Blueprint
from swarmpulse.peers.training.objectives import objective_of
from swarmpulse.peers.training.objectives.witness import InputGradients, agreement
from swarmpulse.schemas.task import Task

ROWS = {"sft": [chat(f"q{number}", "yes " * number) for number in range(1, 7)]}
CPU = torch.device("cpu")


@pytest.fixture(params=get_args(Task.model_fields["objective"].annotation))
def made(request, tmp_path):
    """The objective, its encoder, its samples and a model."""
    reading, task = reading_of(tmp_path, ROWS[request.param], objective=request.param)
    samples = [each for group in reading.encoder.samples(reading.pieces()) for each in group]
    return objective_of(task), reading.encoder, samples, Blueprint(task).base()


def test_a_shard_gives_its_samples_back_and_other_bytes_are_refused(made):
    objective, encoder, samples, _ = made
    again = objective.unpack(encoder.pack(samples))
    assert list(map(encoder.text_spans, again)) == list(map(encoder.text_spans, samples))
    assert objective.count_tokens(again) == encoder.tokens > 0
    with pytest.raises(SwarmpulseError, match="Upgrade"):
        objective.unpack(b"no shard")


def test_a_batchs_gradient_and_witnesses_do_not_depend_on_how_it_is_cut(made):
    def backward(size):
        model.zero_grad()
        signs = []
        for start in range(0, len(samples), size):
            (size * objective.loss(model, samples[start : start + size], CPU)).backward()
            signs += inputs.take_signs(range(start, start + size))
        return torch.cat([each.grad.flatten() for each in model.parameters()]), signs

    objective, _, samples, model = made
    inputs = InputGradients(model)
    (whole, signs), (single, single_signs) = backward(len(samples)), backward(1)
    assert torch.allclose(whole, single, atol=1e-5) and whole.any()
    assert min(map(agreement, signs, single_signs)) > 0.7


def test_training_lowers_the_held_out_loss(made):
    objective, _, samples, model = made
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with torch.no_grad():
        before = objective.held_out_loss(model, samples, CPU)
    for _ in range(10):
        objective.loss(model, samples, CPU).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        assert objective.held_out_loss(model, samples, CPU) < before / 2
