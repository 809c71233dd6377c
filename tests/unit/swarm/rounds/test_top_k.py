import torch

from support.vectors import as_update, decoded, one_matrix
from swarmpulse.swarm.rounds.codecs import step_codec, update_codec
from swarmpulse.swarm.rounds.codecs.top_k import CHUNK


def test_the_largest_of_each_chunk_are_sent_with_their_signs():
    original = torch.randn(4 * CHUNK, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    sent = decoded(update_codec(one_matrix(len(original))), as_update(original.clone()), len(original))
    for chunk, its_sent in zip(original.split(CHUNK), sent.split(CHUNK), strict=True):
        chosen = its_sent != 0
        assert chosen.sum() == CHUNK // 32 and chunk[chosen].abs().min() >= chunk[~chosen].abs().max()
        assert torch.equal(its_sent[chosen].sign(), chunk[chosen].sign())


def test_the_sizes_fit_a_home_link():
    model = one_matrix(10**8)
    assert update_codec(model).max_size < 0.04 * 10**8 and step_codec(model).max_size < 0.115 * 10**8
