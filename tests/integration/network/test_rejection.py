"""Bad records and forged decisions, on real nodes."""

import time
from collections import Counter

import pytest

from support import make_decision, make_report, publish_reports, wait_until
from support.strangers import store
from swarmpulse.schemas.decision import Decisions
from swarmpulse.swarm.control.load import Load
from swarmpulse.swarm.network.publisher import sign_report
from swarmpulse.swarm.network.reader import Reader
from swarmpulse.swarm.network.subscriber import adopt
from swarmpulse.swarm.protocol.identity import Identity, public_key_of
from swarmpulse.swarm.protocol.records import Kind, encode, key_for, report_keys, sign


def read(reader):
    """The reports, and the rest of the reading."""
    reports = []
    return reports, reader.read(lambda *found: reports.append(found))


def bad_reports(victim):
    """Each is meant for the victim's own key, beside its good record."""
    now, body = time.time(), encode(make_report(total=999, at=time.time()))

    def signed(body, run_id="run", expiry=now + 600, kind=Kind.REPORT):
        return sign(victim, kind, run_id, body, expiry).raw

    good = signed(body)
    return [
        ("unsigned", body),
        ("bad_signature", good.replace(b"999", b"998")),
        ("bad_signature", Identity().sign(good[64:])),
        ("misplaced", signed(body, run_id="another")),
        ("misplaced", signed(encode(make_decision()), kind=Kind.DECISION)),
        ("oversized", signed(body + b" " * 3000)),
        ("endless", signed(body, expiry=float("inf"))),
        ("non_finite", signed(body.replace(b'"loss":4.0', b'"loss":NaN'))),
        ("non_finite", signed(body.replace(b'"loss":4.0', b'"loss":1e999'))),
        ("invalid", signed(body.replace(b'"step":1', b'"step":"1"'))),
        ("invalid", signed(body.replace(b'"step":1', b'"step":-1'))),
        ("invalid", signed(b"[]")),
    ]


def test_bad_records_on_a_plain_replica_are_counted_once_and_their_neighbour_is_read(start_plain_node, start_node):
    replica, victim = start_plain_node(), Identity()
    good = sign_report(victim, "run", make_report(at=time.time()))
    assert start_node(replica.addresses, client_mode=True).publish(good) == 1
    bad = bad_reports(victim)
    for number, (_, raw) in enumerate(bad):
        assert store(replica, good.key, raw, subkey=number)
    reader = Reader(start_node(replica.addresses, client_mode=True), "run", None)
    (reports, first), (again, second) = read(reader), read(reader)
    assert [(peer, report.samples_total) for peer, report in reports] == [(victim.id, 10)]
    assert first.rejected == Counter(reason for reason, _ in bad)
    assert first.complete
    assert (again, second.rejected) == ([], {})


def test_a_stranger_cannot_wipe_hide_or_replace_reports_on_our_nodes(coordinate, start_plain_node, start_node):
    coordinator, victim = coordinate(), Identity()
    good = sign_report(victim, "run", make_report(at=time.time()))
    assert start_node(coordinator.addresses, client_mode=True).publish(good) == 1
    stranger, far = start_plain_node(coordinator.addresses, client_mode=True), time.time() + 3600
    attack = {"at": coordinator.id, "expiry": far}
    assert not store(stranger, good.key, b"wipe", **attack)
    assert not store(stranger, good.key, b"replace", subkey=good.subkey, **attack)
    assert not store(stranger, good.key, good.raw, subkey=b"hide", in_cache=True, **attack)
    wait_until(lambda: coordinator.status().rejected == {"unsigned": 2})
    assert coordinator.status().samples_total == 10
    reports, _ = read(Reader(start_node(coordinator.addresses, client_mode=True), "run", None))
    assert [peer for peer, _ in reports] == [victim.id]


def test_reports_from_another_run_of_the_same_name_are_not_counted(coordinate, start_node):
    coordinator = coordinate()
    report = make_report(at=time.time(), instance="f" * 16)
    start_node(coordinator.addresses, client_mode=True).publish(sign_report(Identity(), "run", report))
    wait_until(lambda: coordinator.status().rejected == {"other_run": 1})
    assert coordinator.status().peers == []


def test_a_strangers_stop_stops_nobody_and_cannot_hide_the_real_one(coordinate, join, start_plain_node, start_node):
    coordinator = coordinate()
    stranger, forger = start_plain_node(coordinator.addresses), Identity()
    peer = join(coordinator)
    forged = make_decision(instance=peer.spec.instance, number=99, reason="forged")
    record = sign(forger, Kind.DECISION, "run", encode(Decisions(in_force=[forged])), time.time() + 29.5 * 86400)
    owners_key = key_for(Kind.DECISION, "run", public_key_of(coordinator.id))
    in_owners_name = forger.sign(record.raw[64:].replace(forger.public_key, public_key_of(coordinator.id)))

    def attack():
        for raw in record.raw, in_owners_name, b"wipe":
            for subkey in public_key_of(coordinator.id) + bytes(8), None:
                for in_cache in False, True:
                    options = {"subkey": subkey, "expiry": time.time() + 40 * 86400, "in_cache": in_cache}
                    store(stranger, owners_key, raw, **options)
                    assert not any(
                        store(stranger, owners_key, raw, at=at, **options) for at in (coordinator.id, peer.id)
                    )

    assert start_node(coordinator.addresses, client_mode=True).publish(record) == 3  # under its own key, it is valid
    attack()
    newcomer = join(stranger, run_id="run", coordinator=coordinator.id)
    assert not peer.should_stop() and not newcomer.should_stop()
    coordinator.stop("real")
    wait_until(lambda: peer.should_stop() and newcomer.should_stop())
    attack()
    coordinator.close()
    latecomer = join(stranger, run_id="run", coordinator=coordinator.id)
    assert (peer.reason, newcomer.reason, latecomer.reason) == ("real", "real", "the run had already ended: real")


def test_every_peer_is_read_over_many_replicas_also_after_some_leave(start_node):
    nodes = [start_node()]
    nodes += [start_node(nodes[0].addresses()) for _ in range(7)]
    writer, identities = start_node(nodes[3].addresses(), client_mode=True), [Identity() for _ in range(200)]
    acknowledgements = {writer.publish(sign_report(each, "run", make_report(at=time.time()))) for each in identities}
    assert acknowledgements == {3}
    for node in nodes[6:]:
        node.close()
    reports, _ = read(Reader(nodes[1], "run", None))
    assert sorted(peer for peer, _ in reports) == sorted(each.id for each in identities)
    # A store returns a second after its first acknowledgement, which can be before a dead replica has failed.
    record = sign_report(Identity(), "run", make_report(at=time.time()))
    wait_until(lambda: writer.publish(record) == 3)


def test_a_reader_that_is_cut_off_says_so_and_a_lone_writer_counts_no_acknowledgement(start_node):
    seed = start_node()
    node = start_node(seed.addresses())
    assert node.fetch_reports(report_keys("run")).complete
    seed.close()
    wait_until(lambda: not node.fetch_reports(report_keys("run")).complete)
    assert node.publish(sign_report(Identity(), "run", make_report(at=time.time()))) == 0


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_cancelled_call_no_longer_seems_pending(cancelled):
    from concurrent.futures import Future

    from swarmpulse.swarm.dht.fork_safety import LiveCalls

    calls = LiveCalls(one=Future())
    if cancelled:
        calls["one"].cancel()
    assert ("one" in calls) is not cancelled


def test_a_report_that_only_one_replica_takes_also_goes_to_the_coordinator(coordinate, start_node):
    """That one could be a stranger who hides what it has acknowledged."""
    coordinator = coordinate()
    run, spec = coordinator._context.run, coordinator._context.spec
    full = [start_node(coordinator.addresses) for _ in range(5)]
    for node in full[1:]:
        node.adopt(run, [], [], Load(reports=0), spec_needed=False)
    writer = start_node(coordinator.addresses, client_mode=True)
    adopt(writer, run, spec)
    publish_reports(writer, *(make_report(at=time.time(), total=1) for _ in range(48)))
    coordinator._refresh._turns.close(timeout=60)
    full[0].close()
    assert len(read(Reader(coordinator._context.node, "run", None))[0]) == 48
