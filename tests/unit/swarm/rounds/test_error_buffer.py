import pytest
import torch

from support.vectors import one_matrix
from swarmpulse.swarm.rounds.chain.catch_up import Link
from swarmpulse.swarm.rounds.codecs import top_k as codec
from swarmpulse.swarm.rounds.codecs import update_codec
from swarmpulse.swarm.rounds.peer.error_buffer import ErrorBuffer


@pytest.mark.parametrize("failing_block", range(3))
def test_running_out_of_memory_while_encoding_loses_nothing(monkeypatch, failing_block):
    def filled():
        buffer = ErrorBuffer([parameter], update_codec(one_matrix(len(parameter))))
        buffer.add(4, Link("digest", None), torch.zeros(0), {})
        return buffer

    def write_block(*arguments):
        if next(blocks) == failing_block:
            raise torch.OutOfMemoryError
        return write(*arguments)

    parameter = torch.zeros(2 * codec.BLOCK + 5)
    parameter.grad = torch.randn_like(parameter)
    calm, troubled, blocks, write = filled(), filled(), iter(range(9)), codec._write_block
    expected = calm.take()
    monkeypatch.setattr(codec, "_write_block", write_block)
    with pytest.raises(torch.OutOfMemoryError):
        troubled.take()
    assert troubled.pending_samples == 4
    assert troubled.take().gradients == expected.gradients and torch.equal(troubled._sum, calm._sum)
