"""What every `Codec` must do."""

import random
import tracemalloc
from contextlib import suppress

import pytest
import torch

from support.vectors import decoded, described, one_matrix
from swarmpulse.swarm.protocol.records import Rejected
from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
from swarmpulse.swarm.rounds.codecs.codec import norm_of, take_message
from swarmpulse.swarm.rounds.codecs.top_k import BLOCK, CHUNK

pytestmark = pytest.mark.parametrize("make", [update_codec, step_codec])


def random_vector(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def sent_of(make, vector):
    codec = make(one_matrix(len(vector)))
    return decoded(codec, take_message(codec, vector), len(vector))


@pytest.mark.parametrize("size", [1, 5, CHUNK - 1, CHUNK, 3 * CHUNK + 7, BLOCK + 1])
def test_what_is_sent_and_what_stays_add_up(make, size):
    codec, original = make(one_matrix(size)), random_vector(size)
    rest = original.clone()
    message = take_message(codec, rest)
    assert torch.equal(rest, original - decoded(codec, message, size)) and rest.norm() < original.norm()
    assert len(message) <= codec.max_size


def test_a_message_means_the_same_for_separate_tensors_as_for_joined_ones(make):
    infos = described([70, 70], [], [0, 3], [9000])
    codec, sizes = make(infos), [each.size for each in infos]
    message = take_message(codec, random_vector(sum(sizes)))
    parts, whole = list(codec.decode(message)), decoded(codec, message, sum(sizes))
    tensors = [torch.zeros(size) for size in sizes]
    for part in parts:
        part.add_to(tensors, -2)
    assert torch.equal(torch.cat(tensors), -2 * whole) and norm_of(parts) == pytest.approx(float(whole.norm()))

    gradient = random_vector(sum(sizes), seed=1)
    parameters = [torch.zeros(each.shape) for each in infos]
    for parameter, values in list(zip(parameters, gradient.split(sizes), strict=True))[1:]:
        parameter.grad = values.view_as(parameter)
    gradient[: sizes[0]] = 0  # the first has none
    sums = [sum(each) for each in zip(*(part.alignment(parameters) for part in parts), strict=True)]
    assert sums == pytest.approx([float(gradient @ whole.sign()), float(gradient[whole != 0].square().sum())], 1e-4)


def test_a_scaled_copy_has_the_pattern_of_its_original_and_another_vector_has_not(make):
    def pattern(vector):
        return [part.pattern(64) for part in codec.decode(take_message(codec, vector))]

    codec = make(one_matrix(2 * CHUNK))
    assert pattern(random_vector(2 * CHUNK)) == pattern(4 * random_vector(2 * CHUNK))
    assert pattern(random_vector(2 * CHUNK)) != pattern(random_vector(2 * CHUNK, seed=1))


@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38])
def test_extreme_values_give_finite_ones(make, value):
    assert sent_of(make, torch.full([100], value)).square().isfinite().all()


def test_a_buffer_that_gets_no_more_gradients_drains_through_every_magnitude(make):
    rest = torch.cat([random_vector(100), torch.zeros(CHUNK), 1e-31 * random_vector(100)])
    original = rest.clone()
    sent = sum(sent_of(make, rest) for _ in range(300))
    assert rest.abs().max() < 1e-30 and torch.allclose(sent, original, atol=1e-5)


def test_whatever_is_decoded_is_refused_or_sound_in_bounded_memory(make):
    rng, size, refused = random.Random(0), 2 * CHUNK + 100, 0
    codec = make(one_matrix(size))
    good = take_message(codec, random_vector(size))
    tracemalloc.start()
    for _ in range(1500):
        raw = bytearray(good)
        for _ in range(rng.choice([1, 1, 2, 20])):
            place = rng.randrange(rng.choice([16, len(good)]))
            raw[place : place + rng.choice([0, 1, 1, 1, 9])] = rng.choice([rng.randbytes(1), b"\xff" * 4, b""])
        refused += 1
        with suppress(Rejected):
            assert decoded(codec, bytes(raw), size).square().isfinite().all()
            refused -= 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 50 < refused < 1450 and peak < 2**20
