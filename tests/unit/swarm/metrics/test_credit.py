from support import make_spec, peer_id
from swarmpulse.schemas.status import PeerStatus, RunStatus
from swarmpulse.swarm.control.policy import work_done
from swarmpulse.swarm.metrics.credit import with_credit

HONEST, LIAR, SILENT, BANNED = map(peer_id, range(4))


def test_claims_order_nothing_and_end_nothing():
    spec = make_spec(max_samples=1001, max_tokens=14_001, banned=[BANNED], own_model=True)
    peers = [
        PeerStatus(id=LIAR, state="training", samples_total=10**6, tokens_total=10**12),
        PeerStatus(id=HONEST, state="training", samples_total=700, tokens_total=7000),
    ]
    claimed = RunStatus(run_id="run", updated_at=0.0, peers=peers, samples_total=10**6, tokens_total=10**12)
    status = with_credit(claimed, spec, {HONEST: 600, LIAR: 300, SILENT: 100, BANNED: 50}, {LIAR})
    assert [(peer.id, peer.flags) for peer in status.peers] == [(HONEST, []), (LIAR, ["failed_checks"])]
    assert (status.samples_accepted, status.tokens_accepted) == (1000, 600 * 10 + 300 * 20 + 100 * 10)
    assert work_done(spec, claimed) and not work_done(spec, status)
    assert work_done(spec, with_credit(claimed, spec, {HONEST: 1001}, ())) == "reached 1,001 samples"
