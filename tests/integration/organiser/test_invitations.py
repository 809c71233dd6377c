"""Invite-only runs, on real nodes."""

import json
import shlex
import stat
import time

import pytest

import swarmpulse
from support import LOOPBACK, make_report, make_spec, wait_until
from support.strangers import store
from swarmpulse.peers.observer.observer import observe
from swarmpulse.peers.observer.options import ObserverOptions
from swarmpulse.swarm.network.publisher import sign_report
from swarmpulse.swarm.protocol.admission import AdmissionPolicy, Invitation
from swarmpulse.swarm.protocol.identity import Identity


def test_a_pass_admits_only_its_holder_to_its_run_until_it_expires():
    owner, holder, spec = Identity(), Identity().id, make_spec()
    invitation = Invitation.parse(Invitation.issue(owner, spec, "ada", 100.0, observer=False).reveal())
    policy, shown = AdmissionPolicy.of(spec, owner.id), invitation.pass_for(holder)
    promoted = shown.model_copy(update={"grant": shown.grant.model_copy(update={"expires_at": None})})
    assert policy.refusal(shown, holder, 99, writing=True) is None
    assert policy.refusal(shown, holder, 100, writing=True) == "expired"
    assert policy.refusal(shown, Identity().id, 0, writing=True) == "foreign"
    assert policy.refusal(promoted, holder, 0, writing=True) == "foreign"
    assert (
        AdmissionPolicy.of(make_spec(instance="f" * 16), owner.id).refusal(shown, holder, 0, writing=True) == "foreign"
    )
    assert invitation.secret.hex() not in repr(invitation) and repr(invitation.secret) not in repr(invitation)


@pytest.mark.slow
def test_an_invitation_made_while_the_coordinator_is_down_admits_and_stays_secret(coordinate, machine, tmp_path):
    coordinate(invite_only=True).close()
    line = machine.run("invite", "--state_dir", "run", "--name", "Ada L", "--expires", "7d")
    *_, address, _, secret = shlex.split(line)
    assert line.startswith("swarmpulse peer --initial_peers ") and line.count("\n") == 1

    coordinator = coordinate()
    stranger = machine.swarmpulse("peer", "--initial_peers", address, "--host_maddrs", LOOPBACK)
    invited = machine.loop(address, invitation=secret, state_dir="ada")
    wait_until(lambda: [peer.invited_as for peer in coordinator.status().peers] == ["Ada L"])
    assert stranger.wait() == 3 and "invite-only. Ask the organiser for a join line" in stranger.err
    assert "expires in 6d23h" in machine.run("invitations", "--state_dir", "run")

    assert "revoked the invitation of Ada L" in machine.run("revoke", "Ada L", "--state_dir", "run")
    assert invited.wait() == 3 and "revoked" in invited.result["reason"]
    assert secret not in invited.out + invited.err + json.dumps(machine.status("--state_dir", "run"))
    assert not any(secret.encode() in path.read_bytes() for path in coordinator.state_dir.iterdir())
    for path in "ada/invitation", "ada/identity.key", "run/identity.key", "run/run.db":
        assert stat.S_IMODE((tmp_path / path).stat().st_mode) == 0o600


def test_without_a_valid_invitation_nobody_joins_or_writes(coordinate, join, start_node, start_plain_node):
    coordinator = coordinate(invite_only=True)
    member = join(coordinator, invitation=coordinator.invite("ada"))
    expired, revoked = coordinator.invite("late", expires=0.001), coordinator.invite("gone")
    other = coordinate("other", invite_only=True).invite("elsewhere")
    coordinator.revoke("gone")
    wait_until(lambda: member.spec.revoked)
    for invitation, problem in (
        (None, "invite-only"),
        (expired, "expired"),
        (revoked, "revoked"),
        (other, "another run"),
    ):
        with pytest.raises(swarmpulse.JoinError, match=problem):
            join(member, invitation=invitation)

    # Matchmaking goes through hivemind's own keys, which the same gate covers.
    stranger = start_plain_node(member.addresses + coordinator.addresses, ensure_bootstrap_success=False)
    record = sign_report(Identity(), "run", make_report(at=time.time()))
    for target in coordinator.id, member.id:
        assert not store(stranger, record.key, record.raw, at=target, subkey=record.subkey)
        assert not store(stranger, bytes(20), b"matchmaking", at=target)

    # A member who publishes for an uninvited key gets it stored, but not counted.
    insider = start_node(coordinator.addresses, True, Invitation.parse(coordinator.invite("insider")))
    assert insider.publish(record) == 2
    wait_until(lambda: coordinator.status().rejected == {"not_invited": 1})
    assert [peer.name for peer in coordinator.status().peers] == ["ada"]


def test_bootstrap_nodes_standbys_and_observers_have_a_way_in(coordinate, join, train, start_node, machine):
    owner = coordinate(invite_only=True)
    flags = ["--initial_peers", *owner.addresses, "--host_maddrs", LOOPBACK]
    seed = machine.swarmpulse("bootstrap", *flags, SWARMPULSE_INVITATION=owner.invite("seed"))
    way_in = {"initial_peers": owner.addresses, "invitation": owner.invite("standby")}
    standby = coordinate(None, standby=True, **way_in)
    owner.add_standby(standby.id)
    invitation, watching = owner.invite("ada"), owner.invite("press", observer=True)
    wait_until(lambda: seed.address and standby._context.spec.standbys)
    owner.close()

    loop = train([seed.address], invitation=invitation)
    with observe(ObserverOptions.parse({"initial_peers": seed.address, "invitation": watching})) as observer:
        wait_until(lambda: [peer.name for peer in observer.status().peers] == ["ada"])
    with pytest.raises(swarmpulse.JoinError, match="for watching only"):
        join([seed.address], invitation=watching)
    record = sign_report(Identity(), "run", make_report(at=time.time()))
    assert start_node([seed.address], True, Invitation.parse(watching)).publish(record) == 0
    standby.stop("by the standby")
    assert loop.wait() == "by the standby"
