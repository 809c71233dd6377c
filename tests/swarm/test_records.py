import json
from contextlib import closing

import pytest

from support import make_report, status_of
from swarmpulse.peers.coordinator.database import Database
from swarmpulse.schemas.base import MAX_COUNT
from swarmpulse.schemas.report import Report
from swarmpulse.swarm.core.observation import summarise
from swarmpulse.swarm.identity import Identity
from swarmpulse.swarm.records import MAX_SIZE, Kind, Rejected, encode, key_for, seal, unseal
from swarmpulse.swarm.shelf import KEY_CAPACITY, Shelf

AUTHOR = Identity()


def sealed(body=None, expires_at=100.0, identity=AUTHOR, kind=Kind.REPORT, **options):
    return seal(identity, kind, "run", body or encode(make_report()), expires_at, **options)


def test_a_change_to_any_byte_is_rejected():
    record = sealed()
    assert unseal(record.raw, record.key, 0).parse(Report) == make_report()
    for place in range(len(record.raw)):
        altered = bytearray(record.raw)
        altered[place] ^= 1
        with pytest.raises(Rejected):
            unseal(bytes(altered), record.key, 0)


@pytest.mark.parametrize(
    ("expiry", "reason"), [(-1.0, "expired"), (1e9, "endless"), (float("inf"), "endless"), (float("nan"), "endless")]
)
def test_expiry_is_bounded(expiry, reason):
    record = sealed(expires_at=expiry)
    with pytest.raises(Rejected, match=reason):
        unseal(record.raw, record.key, 0)


def test_fields_of_a_newer_writer_are_ignored():
    body = make_report().model_dump() | {"mood": "fine"}
    body["metrics"]["humidity"] = 0.4
    assert sealed(json.dumps(body).encode()).parse(Report) == make_report()


def test_text_from_a_peer_cannot_drive_a_terminal_but_keeps_its_script():
    assert make_report(name="a\x1b[2J\nb\u202e").name == "a\ufffd[2J\ufffdb\ufffd"
    assert make_report(name="Zoë 学习 می\u200cشود").name == "Zoë 学习 می\u200cشود"


def test_the_largest_honest_records_fit():
    wide = "\N{GRINNING FACE}" * 64
    report = make_report(MAX_COUNT, -1e29 / 3, MAX_COUNT, name=wide, device=wide, tokens_total=MAX_COUNT)
    assert len(sealed(encode(report)).raw) < MAX_SIZE[Kind.REPORT]
    assert len(encode(summarise(status_of(*[report] * 100), "0" * 16))) < MAX_SIZE[Kind.SUMMARY] - 256


def test_a_shelf_keeps_the_later_record_whatever_is_replayed():
    shelf, old, new = Shelf(), sealed(expires_at=10.0), sealed(expires_at=20.0)
    assert [shelf.offer(each.key, each.raw, 0) for each in (old, new, old, new)] == [True, True, False, True]
    shelf.sweep(15)
    assert shelf.under(new.key, 15) == [new]
    shelf.sweep(25)
    assert list(shelf) == []


def test_a_full_key_turns_newcomers_away_but_not_its_members():
    shelf, body = Shelf(), b" " * 1800
    offers = [sealed(body, slot=number.to_bytes(8)) for number in range(KEY_CAPACITY // 1800)]
    assert not all(shelf.offer(each.key, each.raw, 0) for each in offers)
    assert shelf.rejected == {"full": 1}
    assert shelf.offer(offers[0].key, sealed(body + b" " * 100, 101.0).raw, 0)


def test_strangers_cannot_crowd_out_the_run_that_a_node_follows():
    shelf = Shelf(capacity=10_000)
    shelf.reserved.add(key_for(Kind.DECISION, "run", AUTHOR.public_key))
    junk = [sealed(identity=Identity(), kind=Kind.DECISION) for _ in range(100)]
    assert not all(shelf.offer(each.key, each.raw, 0) for each in junk)
    real = sealed(kind=Kind.DECISION)
    assert shelf.offer(real.key, real.raw, 0)


def test_what_was_signed_by_a_clock_far_ahead_does_not_block_later_decisions(tmp_path):
    signer, shelf, year = Identity(), Shelf(), 365 * 86400.0
    with closing(Database(tmp_path)) as database:
        for now in year, 0.0:
            record = seal(signer, Kind.DECISION, "run", b"{}", database.later_expiry(now + 86400))
            assert shelf.offer(record.key, record.raw, now)
        assert database.later_expiry(80000) > record.expires_at == 86400
