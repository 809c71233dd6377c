import pytest
import torch
import transformers

from swarmpulse.peers.frameworks.counting import StepCounts

pytestmark = pytest.mark.floors
LENGTHS = [3, 5, 2, 9, 4, 4, 7, 6]


@pytest.mark.parametrize(
    "options",
    [{}, {"return_flash_attn_kwargs": True}, {"return_position_ids": False, "return_seq_idx": True}],
    ids=["positions", "bounds", "numbers"],
)
def test_a_padding_free_batch_counts_its_sequences(options):
    counts = StepCounts()
    for _ in range(8):
        counts.add_batch(transformers.DataCollatorWithFlattening(**options)([{"input_ids": [1] * n} for n in LENGTHS]))
    assert (int(counts.samples), int(counts.tokens)) == (64, 8 * sum(LENGTHS))


@pytest.mark.parametrize(
    ("positions", "samples"),
    [([[0, 1, 2, 0, 1, 0, 0, 0]], 2), ([[2, 3, 2, 3, 4]], 2), ([[0, 1, 2], [0, 1, 2]], 2), ([[0]], 1)],
    ids=["padded at the end", "counted from 2", "plain rows", "one token"],
)
def test_other_layouts_of_positions(positions, samples):
    positions = torch.tensor(positions)
    assert int(StepCounts().add_batch({"input_ids": positions, "position_ids": positions})) == samples


def test_a_mask_hides_padding_and_no_sequence():
    positions = torch.tensor([[0, 1, 0, 0, 1], [1, 1, 0, 1, 2]])
    batch = {
        "input_ids": positions,
        "position_ids": positions,
        "attention_mask": torch.tensor([[1] * 5, [0, 0, 1, 1, 1]]),
    }
    assert int(StepCounts().add_batch(batch)) == 3 + 1
