"""Whatever goes into a parser of ours, only its own error comes out."""

import random
import tracemalloc
from contextlib import suppress

import pytest

from support import ROOT, make_decision, make_orders, make_report, make_spec, make_status, peer_id
from swarmpulse import ConfigError
from swarmpulse.peers.coordinator.options import CoordinatorOptions, load_options
from swarmpulse.peers.peer.options import PeerOptions
from swarmpulse.schemas.decision import Decisions
from swarmpulse.schemas.report import Averaging, Evaluation, Report, Sketch
from swarmpulse.schemas.spec import RunSpec
from swarmpulse.schemas.stored import NodeMemory
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.progress import aggregate, with_orders
from swarmpulse.swarm.protocol.admission import Invitation
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.records import Kind, Rejected, claimed_place, encode, sign, verify
from swarmpulse.swarm.runtime.files import load_stored

SIGNER = Identity()
ADDRESS = f"/ip4/127.0.0.1/tcp/31337/p2p/{peer_id(1)}"
INVITATION = Invitation.issue(SIGNER, make_spec(), "ada", 1e10, observer=False).reveal()
PIECES = [
    *(bytes([byte]) for byte in b"\x00\x1b\n\r\t /\\:.,-+@~%\"'[]{}=09e\xff\xc3"),
    *(b"9" * 40, b"9" * 5000, b"1e999", b"1e-320", b"NaN", b"null", b"true", b"[" * 3000, b"\\ud800", b"/p2p-circuit"),
    *(
        b"/dns4/",
        b"/ip6/::",
        b"/unix/",
        b"/p2p/",
        b"/quic",
        *(each.encode() for each in "\u0663\u00b2\u202e\ufeff\u0130"),
    ),
]
SETTINGS = {
    "initial_peers": [ADDRESS, f"/dns4/example.invalid/udp/1/quic/p2p/{peer_id(1)}/p2p-circuit/p2p/{peer_id(2)}"],
    "host_maddrs": ["/ip4/0.0.0.0/tcp/0", "/ip6/::/tcp/80"],
    "invitation": [INVITATION],
    "coordinator": [peer_id(1)],
    "time_limit": ["1h30m", "1-12:00:05", "2.5"],
    "active_hours": ["22:00-07:00"],
    "duty_cycle": ["50%"],
    "dashboard": ["127.0.0.1:8765", "[::1]:80"],
    "webhook": ["https://example.invalid:443/hook"],
    "max_steps": ["1e3"],
}


def mutations(samples, count):
    rng = random.Random(0)
    for _ in range(count):
        data = rng.choice(samples)
        for _ in range(rng.choice([1, 1, 2, 4])):
            start = rng.randint(0, len(data))
            end = start + rng.choice([0, 0, 1, 1, 3, rng.randint(0, len(data))])
            data = (
                data[:start]
                + rng.choice([b"", rng.choice(PIECES), rng.choice(PIECES), data[start:end] * 2])
                + data[end:]
            )
        yield data


def parse_setting(name, text):
    if name in PeerOptions.model_fields:
        return PeerOptions.parse({"initial_peers": ADDRESS, name: text})
    return CoordinatorOptions.parse({name: text})


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name):
    refusals = []
    for data in mutations([each.encode() for each in SETTINGS[name]], 1500):
        try:
            parse_setting(name, data.decode(errors="surrogateescape"))  # as Python decodes a command line
        except ConfigError as error:
            refusals.append(str(error))
    assert refusals and all(len(text) < 1000 and not set(text) & set("\n\x1b") for text in refusals)
    assert not any(INVITATION[20:60] in text for text in refusals)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_huge_setting_is_refused_without_much_memory(name):
    huge = SETTINGS[name][0][:-1] * (10**7 // len(SETTINGS[name][0])) + " 1"
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError):
            parse_setting(name, huge)
        assert tracemalloc.get_traced_memory()[1] < 6 * len(huge)
    finally:
        tracemalloc.stop()


def test_no_altered_record_or_invitation_passes():
    record = sign(SIGNER, Kind.REPORT, "run", encode(make_report()), 100.0)
    for raw in set(mutations([record.raw], 3000)) - {record.raw}:
        claimed_place(raw)
        with pytest.raises(Rejected):
            verify(raw, record.key, 0)
    for data in mutations([INVITATION.encode()], 500):
        with suppress(ValueError):
            assert Invitation.parse(data.decode(errors="replace")).reveal() == INVITATION


def test_whatever_a_peer_signs_the_figures_can_be_worked_out_and_written():
    averaging = Averaging(sketches=[Sketch(step=1, norm=1.0, values=(1.0, 2.0, 3.0, 4.0))])
    extras = {"evaluation": Evaluation(step=1, loss=2.0), "user_metrics": {"a": 1.0}, "averaging": averaging}
    body = encode(make_report(name="ada", started_at=0.0, tokens_total=1, steps_per_second=1.0, **extras))
    ledger, orders, taken = Ledger(), make_orders(max_steps=100, max_samples=100), 0
    for number, data in enumerate(mutations([body], 6000)):
        with suppress(Rejected):
            report = sign(SIGNER, Kind.REPORT, "run", data, 100.0).parse(Report)
            ledger.record(peer_id(number % 4), report.model_copy(update={"sequence": number}), 0.0, watching=True)
            status = with_orders(aggregate(ledger, make_status(), orders, 0.0), orders, 0.0)
            assert type(status).model_validate_json(encode(status)) == status
            taken += 1
    assert taken > 300


@pytest.mark.parametrize("message", [make_spec(time_limit=5.0, crowd=512), Decisions(in_force=[make_decision()])])
def test_control_records(message):
    outcomes = set()
    for data in mutations([encode(message)], 2000):
        try:
            outcomes.add(type(sign(SIGNER, Kind.SPEC, "run", data, 100.0).parse(type(message))))
        except Rejected as rejection:
            outcomes.add(rejection.reason)
    assert {type(message), "invalid"} <= outcomes <= {RunSpec, Decisions, "invalid", "non_finite"}


@pytest.mark.parametrize(
    ("sample", "load"),
    [
        ((ROOT / "examples/run.toml").read_bytes(), lambda path: load_options({"config": path})),
        (encode(NodeMemory(initial_peers=[ADDRESS])), lambda path: load_stored(path, NodeMemory)),
        ((ROOT / "tests/formats/v1/identity.key").read_bytes(), Identity.load_or_create),
    ],
    ids=["config", "node.json", "identity"],
)
def test_a_damaged_file_is_named_and_left_as_it_is(tmp_path, sample, load):
    path, refused = tmp_path / "file", 0
    for data in mutations([sample], 800):
        path.write_bytes(data)
        try:
            load(path)
        except ConfigError as error:
            assert str(path) in str(error)
            refused += 1
        assert path.read_bytes() == data
    assert refused > 100
