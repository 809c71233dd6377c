"""A model that is one matrix, for tests of codecs and optimizers."""

import torch

from swarmpulse.schemas.chain import TensorInfo
from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
from swarmpulse.swarm.rounds.codecs.codec import take_message


def described(*shapes):
    return [TensorInfo(names=[f"t{number}"], shape=shape, dtype="float32") for number, shape in enumerate(shapes)]


def one_matrix(size):
    return described([1, size])


def as_update(vector):
    return take_message(update_codec(one_matrix(len(vector))), vector)


def as_step(vector):
    return take_message(step_codec(one_matrix(len(vector))), vector)


def decoded(codec, message, size):
    vector = torch.zeros(size)
    for part in codec.decode(message):
        part.add_to([vector])
    return vector
