"""Credit, leaving, and coming back."""

from support import lines_with, wait_until


def test_a_peer_sees_its_share_and_rank_and_gets_a_receipt(coordinate, join, log):
    coordinator = coordinate(max_samples=1000)
    small, large = join(coordinator, client_mode=True), join(coordinator)
    small.report(step=1, samples=100)
    large.report(step=1, samples=300)
    standing = wait_until(lambda: small.standing and small.standing.share == 0.25 and small.standing)
    assert (standing.samples_total, standing.rank, standing.contributors, standing.progress) == (100, 2, 2, 0.4)
    small.close()
    (receipt,) = lines_with(log, "Receipt: ")
    assert receipt.startswith("Receipt: 100 samples in ")
    assert receipt.endswith(
        "all reported. At the coordinator's last count you had 100 samples (25.0%), rank 2 of 2. Thank you!"
    )


def test_a_banned_peer_has_no_rank_and_its_receipt_says_why(coordinate, join, log):
    coordinator = coordinate()
    peer = join(coordinator, name="ada")
    peer.report(step=1, samples=100)
    wait_until(lambda: peer.standing and peer.standing.samples_total)
    coordinator.ban("ada")
    wait_until(lambda: lines_with(log, "has banned this peer"))
    assert peer.standing is None
    peer.close()
    (receipt,) = lines_with(log, "Receipt: ")
    assert receipt.endswith("They do not count, because the organiser has banned this peer.")


def test_without_a_coordinator_it_says_that_nobody_has_acknowledged_it(coordinate, join, log):
    coordinator = coordinate()
    peer = join(coordinator)
    coordinator.close()
    wait_until(lambda: any(line.startswith("No coordinator has acknowledged this peer") for line in log))
    peer.close()
    (receipt,) = lines_with(log, "Receipt: ")
    assert "No node confirmed the last report" in receipt
