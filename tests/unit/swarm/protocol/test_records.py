import json
from contextlib import closing

import pytest

from support import lines_with, make_report, status_of
from swarmpulse.peers.coordinator.store.database import Database
from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.report import Report
from swarmpulse.swarm.metrics.observation import summarise
from swarmpulse.swarm.network.publisher import sign_report
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.record_store import KEY_CAPACITY, RecordStore
from swarmpulse.swarm.protocol.records import MAX_SIZE, Kind, Rejected, encode, key_for, sign, verify

AUTHOR = Identity()


def signed_record(body=None, expires_at=100.0, identity=AUTHOR, kind=Kind.REPORT, **options):
    return sign(identity, kind, "run", body or encode(make_report()), expires_at, **options)


def test_a_change_to_any_byte_is_rejected():
    record = signed_record()
    assert verify(record.raw, record.key, 0).parse(Report) == make_report()
    for place in range(len(record.raw)):
        altered = bytearray(record.raw)
        altered[place] ^= 1
        with pytest.raises(Rejected):
            verify(bytes(altered), record.key, 0)


@pytest.mark.parametrize(
    ("expiry", "reason"), [(-1.0, "expired"), (1e9, "endless"), (float("inf"), "endless"), (float("nan"), "endless")]
)
def test_expiry_is_bounded(expiry, reason):
    record = signed_record(expires_at=expiry)
    with pytest.raises(Rejected, match=reason):
        verify(record.raw, record.key, 0)


def test_fields_of_a_newer_writer_are_ignored():
    body = make_report().model_dump() | {"mood": "fine"}
    body["metrics"]["humidity"] = 0.4
    assert signed_record(json.dumps(body).encode()).parse(Report) == make_report()


def test_text_from_a_peer_cannot_drive_a_terminal_but_keeps_its_script():
    assert make_report(name="a\x1b[2J\nb\u202e").name == "a\ufffd[2J\ufffdb\ufffd"
    assert make_report(name="Zoë 学习 می\u200cشود").name == "Zoë 学习 می\u200cشود"


def test_the_largest_honest_records_fit():
    wide = "\N{GRINNING FACE}" * 64
    report = make_report(MAX_COUNT, -1e29 / 3, MAX_COUNT, name=wide, device=wide, tokens_total=MAX_COUNT)
    assert len(signed_record(encode(report)).raw) < MAX_SIZE[Kind.REPORT]
    assert len(encode(summarise(status_of(*[report] * 100), "0" * 16))) < MAX_SIZE[Kind.SUMMARY] - 256


def test_a_report_that_would_not_fit_loses_digits_and_then_its_last_metrics(log):
    wide = "\N{GRINNING FACE}" * 64
    metrics = [(f"{number}".ljust(32, "x"), -(number + 1) / 7e20) for number in range(32)]
    fields = {"user_metrics": dict(metrics), "at": 1.0}
    for extras, whole in ({}, True), ({"name": wide, "device": wide, "failure": wide * 3}, False):
        record = sign_report(Identity(), "r" * 64, make_report(**fields, **extras))
        sent = verify(record.raw, record.key, 0).parse(Report).user_metrics
        assert sent == pytest.approx(dict(metrics[: len(sent)]), rel=1e-5, abs=0) and len(sent) > 8
        assert (len(sent) == 32) == whole == (not lines_with(log, "no room for the last metrics"))
    crowd = status_of(*[make_report(name=wide, device=wide, failure=wide * 4, **fields)] * 100)
    assert len(encode(summarise(crowd, "0" * 16))) < MAX_SIZE[Kind.SUMMARY] - 256


def test_a_shelf_keeps_the_later_record_whatever_is_replayed():
    record_store, old, new = RecordStore(), signed_record(expires_at=10.0), signed_record(expires_at=20.0)
    assert [record_store.offer(each.key, each.raw, 0) for each in (old, new, old, new)] == [True, True, False, True]
    record_store.sweep(15)
    assert record_store.under(new.key, 15) == [new]
    record_store.sweep(25)
    assert list(record_store) == []


def test_a_full_key_turns_newcomers_away_but_not_its_members():
    record_store, body = RecordStore(), b" " * 1800
    offers = [signed_record(body, slot=number.to_bytes(8)) for number in range(KEY_CAPACITY // 1800)]
    assert not all(record_store.offer(each.key, each.raw, 0) for each in offers)
    assert record_store.rejected == {"full": 1}
    assert record_store.offer(offers[0].key, signed_record(body + b" " * 100, 101.0).raw, 0)


def test_strangers_cannot_crowd_out_the_run_that_a_node_follows():
    record_store = RecordStore(capacity=10_000)
    record_store.reserved.add(key_for(Kind.DECISION, "run", AUTHOR.public_key))
    junk = [signed_record(identity=Identity(), kind=Kind.DECISION) for _ in range(100)]
    assert not all(record_store.offer(each.key, each.raw, 0) for each in junk)
    real = signed_record(kind=Kind.DECISION)
    assert record_store.offer(real.key, real.raw, 0)


def test_what_was_signed_by_a_clock_far_ahead_does_not_block_later_decisions(tmp_path):
    signer, record_store, year = Identity(), RecordStore(), 365 * 86400.0
    with closing(Database(tmp_path)) as database:
        for now in year, 0.0:
            record = sign(signer, Kind.DECISION, "run", b"{}", database.later_expiry(now + 86400))
            assert record_store.offer(record.key, record.raw, now)
        assert database.later_expiry(80000) > record.expires_at == 86400
