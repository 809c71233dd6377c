import shlex

import pytest

from support import INSTANCE, make_spec, peer_id
from swarmpulse import ConfigError
from swarmpulse.swarm.network.options import NetworkOptions
from swarmpulse.swarm.protocol.identity import Identity
from swarmpulse.swarm.protocol.run_key import RunKey, key_for_run, key_problem, with_key

OWNER = Identity()
KEY, OTHER = RunKey.of(OWNER, INSTANCE), RunKey.of(OWNER, "f" * 16)
PLAIN = f"/ip4/127.0.0.1/tcp/1/p2p/{OWNER.id}"
(KEYED,) = with_key([PLAIN], KEY)


@pytest.mark.parametrize("pasted", [KEYED, f"`{KEYED}`.", f"{KEYED}/", f"swarmpulse peer --initial_peers {KEYED}\r\n"])
def test_a_pasted_address_gives_its_key_and_a_plain_multiaddr(pasted):
    options = NetworkOptions.parse({"initial_peers": pasted})
    assert (options.initial_peers, options.run_keys) == ([PLAIN], [KEY])
    assert shlex.quote(KEYED) == KEYED and KEY.secret not in repr(options)


@pytest.mark.parametrize("cut", range(1, 37))
def test_a_line_that_is_cut_short_is_refused_and_its_key_is_not_quoted(cut):
    with pytest.raises(ConfigError, match="cut short") as error:
        NetworkOptions.parse({"initial_peers": KEYED[:-cut] if cut < 36 else KEYED.replace("/tcp/1/", "/tcp/x/")})
    assert KEY.secret[:4] not in str(error.value).replace(OWNER.id, "")


def test_a_proof_serves_one_peer_in_one_run():
    proof = KEY.proof_for(peer_id(1))
    assert KEY.admits(proof, peer_id(1))
    assert not any([KEY.admits(proof, peer_id(2)), OTHER.admits(proof, peer_id(1)), KEY.admits(None, peer_id(1))])
    assert RunKey.of(OWNER, INSTANCE) == KEY != RunKey.of(Identity(), INSTANCE)


def test_the_key_that_fits_is_taken_and_any_other_is_named():
    spec = make_spec(key_mark=KEY.mark)
    assert key_for_run(spec, [OTHER, KEY]) == KEY and key_for_run(make_spec(), [KEY]) is None
    assert key_problem(spec, KEY) is key_problem(make_spec(), None) is None
    assert "whole line" in key_problem(spec, None) and "not that of run" in key_problem(spec, OTHER)
