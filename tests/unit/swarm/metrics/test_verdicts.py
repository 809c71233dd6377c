import re

from support import ROOT, make_report, make_spec, peer_id, status_of
from swarmpulse.swarm.metrics.account import STOCK_FLAGS
from swarmpulse.swarm.metrics.ledger import Ledger
from swarmpulse.swarm.metrics.verdicts import flags_in_words, is_counted


def test_each_flag_of_the_guide_has_its_words_its_figures_and_its_effect():
    guide = (ROOT / "docs/organiser.md").read_text().split("## Flags")[1].split("\n## ")[0]
    flags = [*re.findall(r"^\| `(\w+)` \|", guide, re.MULTILINE), *STOCK_FLAGS]
    ledger = Ledger()
    ledger.record(peer_id(0), report := make_report(step=7, total=12_345), 0.0, watching=False)
    status = status_of(report)
    (peer,) = status.peers
    assert is_counted(peer, make_spec()).counted
    peer.flags = flags
    peer.samples_accepted = 12_400  # the last step is newer than the report
    words = {each.flag: each for each in flags_in_words(peer, ledger.account(peer.id), status, make_spec(), "zeros")}
    assert len(words) == 11 and all(each.text.endswith(".") and each.effect.endswith(".") for each in words.values())
    assert "12,345 samples" in words["counter_jumped"].text and "all zero" in words["failed_checks"].text
    assert "12,400 samples in the model, and its last report told of 12,345." in words["failed_checks"].text
    assert not is_counted(peer, make_spec()).counted
