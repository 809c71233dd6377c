import random
import tracemalloc
from contextlib import suppress

import pytest
import torch

from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.codecs.top_k import BLOCK, CHUNK, decode, max_encoded_size, take_largest


def random_vector(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def decoded(encoded, size, keep_one_in):
    vector = torch.zeros(size)
    for entries in decode(encoded, size, keep_one_in):
        entries.add_to(vector)
    return vector


@pytest.mark.parametrize("size", [1, 5, CHUNK - 1, CHUNK, 3 * CHUNK + 7, BLOCK + 1])
@pytest.mark.parametrize("keep_one_in", [8, 32])
def test_what_is_sent_and_what_stays_add_up(size, keep_one_in):
    original = random_vector(size)
    rest = original.clone()
    encoded = take_largest(rest, keep_one_in)
    sent = decoded(encoded, size, keep_one_in)
    assert torch.equal(rest, original - sent) and rest.norm() < original.norm()
    assert len(encoded) <= max_encoded_size(size, keep_one_in)


def test_the_largest_of_each_chunk_are_sent_with_their_signs():
    original = random_vector(4 * CHUNK).bfloat16().float()
    sent = decoded(take_largest(original.clone(), 32), len(original), 32)
    for chunk, its_sent in zip(original.split(CHUNK), sent.split(CHUNK), strict=True):
        chosen = its_sent != 0
        assert chosen.sum() == CHUNK // 32 and chunk[chosen].abs().min() >= chunk[~chosen].abs().max()
        assert torch.equal(its_sent[chosen].sign(), chunk[chosen].sign())


def test_the_sizes_fit_a_home_link():
    assert max_encoded_size(10**8, 32) < 0.04 * 10**8 and max_encoded_size(10**8, 8) < 0.115 * 10**8


@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38])
def test_extreme_values_give_finite_ones(value):
    assert decoded(take_largest(torch.full([100], value), 32), 100, 32).square().isfinite().all()


def test_a_buffer_that_gets_no_more_gradients_drains_through_every_magnitude():
    rest = torch.cat([random_vector(100), torch.zeros(CHUNK), 1e-31 * random_vector(100)])
    original, sent = rest.clone(), torch.zeros_like(rest)
    for _ in range(300):
        sent += decoded(take_largest(rest, 32), len(rest), 32)
    assert rest.abs().max() < 1e-30 and torch.allclose(sent, original, atol=1e-5)


def test_whatever_is_decoded_is_refused_or_sound_in_bounded_memory():
    rng, size, refused = random.Random(0), 2 * CHUNK + 100, 0
    good = take_largest(random_vector(size), 32)
    tracemalloc.start()
    for _ in range(3000):
        raw = bytearray(good)
        for _ in range(rng.choice([1, 1, 2, 20])):
            place = rng.randrange(rng.choice([16, len(good)]))
            raw[place : place + rng.choice([0, 1, 1, 1, 9])] = rng.choice([rng.randbytes(1), b"\xff" * 4, b""])
        refused += 1
        with suppress(Rejected):
            assert decoded(bytes(raw), size, 32).square().isfinite().all()
            refused -= 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 < refused < 2900 and peak < 2**20
