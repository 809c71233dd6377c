"""What `init` chooses."""

import random
from collections import Counter

import pytest

from swarmpulse.peers.planning.first_settings import ModelShape, choose_settings

SMALL = ModelShape(width=576, positions=8192)


@pytest.mark.parametrize(
    ("chats", "epochs", "batch"), [(3, 10, 3), (54, 10, 8), (270, 4, 8), (5000, 3, 64), (50_000, 1, 128)]
)
def test_less_data_gets_more_epochs_and_smaller_steps(chats, epochs, batch):
    chosen = choose_settings(Counter({50: chats}), 0, SMALL)
    assert (chosen.epochs, chosen.batch_size) == (epochs, batch)


@pytest.mark.parametrize(
    ("chats", "text", "model", "length"),
    [
        ({50: 999, 700: 1}, 0, SMALL, 1024),
        ({50: 999, 9000: 1}, 0, SMALL, 1024),
        ({50: 900, 1500: 100}, 0, SMALL, 2048),
        ({9000: 10}, 0, SMALL, 4096),
        ({9000: 10}, 0, ModelShape(positions=1000), 1000),
        ({}, 10**8, SMALL, 1024),
        ({}, 30_000, SMALL, 128),
        ({}, 10**8, None, 128),
    ],
)
def test_the_length_follows_the_data_within_the_models_limit(chats, text, model, length):
    assert choose_settings(Counter(chats), text, model).sequence_length == length


def test_a_wider_model_gets_a_lower_rate():
    rates = [choose_settings(Counter({9: 9}), 0, ModelShape(width)).learning_rate for width in (64, 576, 2048, 4096)]
    assert rates == [0.002, 0.002, 0.0005, 0.0002]


def test_every_choice_leaves_steps_to_warm_up_in_to_decay_in_and_to_evaluate():
    rng = random.Random(0)
    for _ in range(300):
        chats = Counter({rng.randint(2, 9000): int(10 ** rng.uniform(0, 7))})
        chosen = choose_settings(chats, rng.choice([0, int(10 ** rng.uniform(0, 10))]), rng.choice([SMALL, None]))
        assert 1 <= chosen.epochs <= 10 and 1 <= chosen.warmup_steps <= chosen.steps / 10
        assert chosen.steps >= 10 * chosen.evaluate_every
