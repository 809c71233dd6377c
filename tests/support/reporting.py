"""Peers that only report, and what a coordinator says of them."""

from support import wait_until


def train(*peers, samples=10, loss=2.0, **counts):
    """Step until all have been told to stop, and close each."""
    steps = iter(range(1, 10**6))

    def one_step():
        step = next(steps)
        for peer in peers:
            if peer.should_stop():
                peer.close()
            else:
                peer.report(step=step, loss=loss, samples=samples, **counts)
        return all(peer.reason for peer in peers)

    wait_until(one_step)


def by_name(coordinator):
    return {peer.name: peer for peer in coordinator.status().peers}


def says(coordinator, text):
    return wait_until(lambda: text in (coordinator.status().bottleneck or ""))
