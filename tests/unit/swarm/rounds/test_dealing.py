import random

import pytest

from swarmpulse.schemas.chain import Corpus, Payload
from swarmpulse.swarm.rounds.dealing import spans
from swarmpulse.swarm.rounds.dealing.dealer import LEASE, Dealer, LostShards, locate


def as_set(found):
    return set(spans.positions(found))


def as_spans(positions):
    return spans.union((each, each + 1) for each in positions)


def test_spans_behave_as_sets():
    rng = random.Random(0)
    for _ in range(300):
        one, other = (set(rng.sample(range(30), rng.randrange(30))) for _ in range(2))
        found = [operation(as_spans(one), as_spans(other)) for operation in (spans.union, spans.without, spans.common)]
        assert found == [as_spans(one | other), as_spans(one - other), as_spans(one & other)]
        assert as_set(spans.first(as_spans(one), 7)) == set(sorted(one)[:7])


@pytest.mark.parametrize("sequences", [1, 7, 8, 61, 64])
def test_each_pass_has_every_sequence_once_and_an_order_of_its_own(sequences):
    corpus = Corpus(sequences=sequences, per_shard=8, longest=2, shards=Payload(size=0, parts=[]))
    passes = [[locate(corpus, 0, lap * sequences + place) for place in range(sequences)] for lap in range(4)]
    assert all(sorted(each) == [divmod(number, 8) for number in range(sequences)] for each in passes)
    assert len(set(map(tuple, passes))) == min(4, sequences)


@pytest.mark.parametrize("seed", range(5))
def test_under_churn_no_position_is_in_two_hands_and_none_is_left_behind(seed):
    rng, dealer, hands, trained = random.Random(seed), Dealer(), {}, []
    for now in range(1500):
        dealer.step = now // 10
        peer = rng.choice("abcd") if now < 1000 else "a"
        if now < 1000 and rng.random() < 0.05:  # it is killed, or its update is refused
            hands[peer] = ()
        hands[peer] = dealer.deal(peer, hands.get(peer, ()), 3 ** "abcd".index(peer) + 4, 32, now)
        if now < 1000:
            held = [position for hand in hands.values() for position in spans.positions(hand)]
            assert len(held) == len(set(held))
        done = spans.first(hands[peer], rng.randrange(12))
        trained += spans.positions(done)
        dealer.returned = spans.union(dealer.returned, done)
        hands[peer] = spans.without(hands[peer], done)
    assert sorted(trained) == list(range(len(trained)))


def test_a_new_dealer_lets_peers_keep_their_hands_and_a_sleeper_loses_its_own():
    dealer = Dealer()
    dealer.returned = ((0, 10), (20, 30))
    assert dealer.deal("a", ((5, 15),), 0, 32, 0) == ((10, 15),)
    assert dealer.deal("b", ((12, 16),), 6, 32, 1) == ((15, 20), (30, 32))
    dealer.step = 3
    assert dealer.deal("b", ((30, 32),), 3, 32, LEASE + 0.5) == ((10, 13), (30, 32))
    assert dealer.deal("a", ((10, 15),), 0, 32, LEASE + 1) == ((13, 15),)
    assert spans.count(dealer.deal("greedy", ((0, 10**9),), 10**9, 32, LEASE + 2)) == 8 * 32


def test_a_sleeper_keeps_its_hand_while_its_work_would_count():
    dealer = Dealer()
    assert dealer.deal("sleeper", (), 10, 32, 0) == ((0, 10),)
    for dealer.step, first in (0, 10), (2, 10), (3, 0):
        assert dealer.deal("other", (), 1, 32, 100 * LEASE) == ((first, first + 1),)


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_sequences_of_lost_shards_are_skipped(seed):
    rng, dealer, seen = random.Random(seed), Dealer(), []
    corpus = Corpus(sequences=rng.randrange(21, 60), per_shard=7, shards=Payload(size=0, parts=[]), longest=1)
    shards = range(-(-corpus.sequences // 7))
    dealer.lost = LostShards(corpus, seed, frozenset(rng.sample(shards, 2)))
    while len(seen) < 3 * corpus.sequences:
        hand = dealer.deal("a", (), rng.randrange(1, 20), 32, 0)
        seen += spans.positions(hand)
        dealer.returned = spans.union(dealer.returned, hand)
    assert seen == [each for each in range(seen[-1] + 1) if locate(corpus, seed, each)[0] not in dealer.lost.shards]
    dealer.lost = LostShards(corpus, seed, frozenset(shards))
    assert dealer.deal("a", (), 5, 32, 0) == ()
