"""Waits that carry a word: every rank gets the answer that a plain model gives."""

import itertools
import random
import re

import pytest

from harness import one_verdict, results, wait_all

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def signed(number):
    return (number - LOWEST) % 2**64 + LOWEST


def near(words, rank, source, size):
    return words.get(source, 0) if 0 <= source < size else words[rank]


# The command, its word's argument, its other argument, and its answer. words lacks dropped ranks.
MODELS = [
    ("broadcast", "word", "source", lambda w, r, x, n: w.get(x, 0)),
    ("shuffle", "word", "source", lambda w, r, x, n: w.get(x, 0)),
    ("shuffle_up", "word", "distance", lambda w, r, x, n: near(w, r, r - x, n)),
    ("shuffle_down", "word", "distance", lambda w, r, x, n: near(w, r, r + x, n)),
    ("shuffle_xor", "word", "mask", lambda w, r, x, n: near(w, r, r ^ x, n)),
    ("any", "vote", None, lambda w, r, x, n: any(w.values())),
    ("all", "vote", None, lambda w, r, x, n: all(w.values())),
    ("ballot", "vote", None, lambda w, r, x, n: [k for k in w if w[k]]),
    ("match_any", "word", None, lambda w, r, x, n: [k for k in w if w[k] == w[r]]),
    ("match_all", "word", None, lambda w, r, x, n: len(set(w.values())) == 1),
    ("sum", "value", None, lambda w, r, x, n: signed(sum(w.values()))),
    ("min", "value", None, lambda w, r, x, n: min(w.values())),
    ("max", "value", None, lambda w, r, x, n: max(w.values())),
]


@pytest.mark.parametrize(
    ("size", "dropped", "rounds"), [(1, [], 3), (5, [], 12), (5, [0, 3], 12), (256, [64, 255], 1)]
)
def test_every_helper_agrees_with_its_model(daemon, spawn, size, dropped, rounds):
    puppets = [spawn() for _ in range(min(size, 4))]
    dice = random.Random(size)

    def send(rank, command, **arguments):
        return puppets[rank % len(puppets)].send(command, h=rank, thread=1, **arguments)

    for rank in range(size):
        puppets[rank % len(puppets)].ok("open", h=rank, rank=rank, ranks=size)
    for rank in dropped:
        send(rank, "drop").expect("OK")
    members = [rank for rank in range(size) if rank not in dropped]
    for reply in results(send(rank, "exchange", word=rank + 7) for rank in members):
        assert reply.words == [0 if rank in dropped else rank + 7 for rank in range(size)]

    for command, word, extra, model in MODELS * rounds:
        pool = [0, 1, -1, 256] if word == "vote" else [0, 1, -5, LOWEST, HIGHEST, 1 << 32]
        pool = dice.sample(pool, dice.randint(1 if rounds > 1 else 3, 4))
        words = {rank: dice.choice(pool) for rank in members}
        others = {rank: dice.randrange(size) for rank in members}
        if command == "broadcast":
            others = dict.fromkeys(members, others[members[0]])
        replies = results(
            send(rank, command, **{word: words[rank]}, **({extra: others[rank]} if extra else {}))
            for rank in members
        )
        expected = [model(words, rank, others[rank], size) for rank in members]
        assert [reply.expect("OK").out for reply in replies] == expected, (command, words, others)


@pytest.mark.parametrize("command", ["shuffle_up", "shuffle_down"])
def test_the_largest_distance_does_not_wrap(open_ranks, command):
    ranks = open_ranks(2)
    sent = (r.send(command, word=10 + i, distance=2**32 - 1) for i, r in enumerate(ranks))
    assert [reply.out for reply in results(sent)] == [10, 11]


CALLS = ["wait", "exchange", "split", *(model[0] for model in MODELS)]


def test_any_two_kinds_of_call_are_a_mismatch(open_ranks):
    ranks = open_ranks(2)
    for calls in itertools.combinations(CALLS, 2):
        for rank, puppet in enumerate(ranks):
            puppet.ok("close")
            puppet.ok("open", name="-".join(calls), rank=rank, ranks=2)
        waits = [rank.send(call) for rank, call in zip(ranks, calls, strict=True)]
        deeds = [f"rank {rank} called muster_{call}" for rank, call in enumerate(calls)]
        one_verdict(ranks, waits, "MISMATCH", "got different calls", *deeds)


@pytest.mark.parametrize("label", [None, "muster_min"])
def test_a_mismatch_of_calls_shows_both_places(open_ranks, label):
    ranks = open_ranks(3)
    waits = [rank.send("min", value=42) for rank in ranks[:2]]
    waits.append(ranks[2].send("wait", label=label, file="train.c", line=7))
    text = one_verdict(ranks, waits, "MISMATCH", "rank 2 called muster_wait at train.c:7").error
    assert re.search(r"ranks 0.1 called muster_min at \S*puppet_words.c:\d+", text), text


def test_a_broadcast_has_one_source(open_ranks):
    ranks = open_ranks(2)
    waits = [puppet.send("broadcast", source=rank) for rank, puppet in enumerate(ranks)]
    one_verdict(ranks, waits, "MISMATCH", "from rank 0", "from rank 1")


@pytest.mark.parametrize(
    ("command", "key", "out"), [("min", "value", 42), ("all", "vote", 1), ("match_all", "word", 1)]
)
def test_a_rank_that_is_dropping_takes_no_part(open_ranks, command, key, out):
    dropper, *others = open_ranks(3)
    dropper.ok("drop")
    replies = results(rank.send(command, **{key: 42}) for rank in others)
    assert [reply.expect("OK").out for reply in replies] == [out, out]


@pytest.mark.parametrize(
    ("command", "arguments", "phrase"),
    [
        *[(model[0], {"null": 1}, "no place") for model in MODELS],
        ("exchange", {"null": 1}, "no place"),
        ("exchange", {"room": 1}, "room for 2"),
        ("ballot", {"room": 0}, "room for 1"),
        ("match_any", {"room": 0}, "room for 1"),
        ("shuffle", {"source": 2}, "use 0 to 1"),
        ("broadcast", {"source": -1}, "use 0 to 1"),
        ("sum", {"h": 5}, "NULL"),
        ("split", {"null": 1}, "no place"),
        ("split", {"colour": -2}, "MUSTER_NO_GROUP"),
    ],
)
def test_a_refused_call_is_no_arrival(open_ranks, command, arguments, phrase):
    ranks = open_ranks(2)
    ranks[0].call(command, **arguments).expect("INVALID", phrase)
    assert wait_all(ranks)[0].generation == 1


def test_an_exchange_compares_labels_and_sees_a_death(open_ranks):
    ranks = open_ranks(2)
    one_verdict(ranks, [r.send("exchange", label=i) for i, r in enumerate(ranks)], "MISMATCH")
    survivor, victim = open_ranks(2, name="other")
    waiting = survivor.send("sum", value=1)
    victim.kill()
    waiting.expect("DIED", "rank 1")
