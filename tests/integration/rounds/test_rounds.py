"""Sparse rounds between real nodes. Every peer here is a client."""

import pytest
import torch

from support import wait_until
from support.sparse import TASK, Net, accepted, kept, same_bits


@pytest.mark.smoke
def test_a_fast_and_a_slow_peer_both_count_and_all_end_with_the_same_bits(sparse_run, trainee, machine, log):
    coordinator = sparse_run()
    fast = trainee(coordinator)
    slow = trainee(coordinator, batch_size=4, batch_time=0.3)
    wait_until(lambda: accepted(coordinator, slow) >= 12 and fast.step >= 60)
    coordinator.stop()
    assert fast.wait() == slow.wait() == "stopped by the organiser"
    assert coordinator.wait(60)

    final = kept(coordinator.state_dir)
    assert same_bits(fast.model, final) and same_bits(slow.model, final)
    assert fast.step == slow.step == coordinator.status().step == coordinator._context.database.orders().stop.at_step
    trained = Net(seed=1)
    trained.load_state_dict(final, strict=True)
    points = torch.randn(256, 4)
    assert trained.eval()(points) < Net().eval()(points) / 4
    assert final["norm.num_batches_tracked"] > 0
    assert not any("Not every peer" in line or "snapshot" in line for line in log)

    rows = machine.status("--state_dir", coordinator.state_dir)["peers"]
    assert rows[0]["samples_total"] >= rows[0]["samples_accepted"] > rows[1]["samples_accepted"] >= 12
    assert sum(row["samples_accepted"] for row in rows) >= fast.step * TASK["target_batch_size"]
    assert all(row["bytes_sent"] > 0 < row["bytes_received"] and 0 < row["busy_share"] <= 1 for row in rows)
