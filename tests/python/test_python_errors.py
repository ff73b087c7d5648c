"""An error in Python names Python's calls and arguments, and leaves the user's own text alone."""

import re

import pytest

from harness import DEADLINE_S
from harness.cluster import launcher_variables
from harness.messages import c_names
from harness.python import import_muster

muster = import_muster()

TWO_HOSTS = launcher_variables(0, 4, 0, 2)
NAMED = {**TWO_HOSTS, "MUSTER_JOB": "job"}


def assert_names(error, advice):
    text = error.args[0]
    assert advice in text and not c_names(text) and "the option" not in text, text


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda b: b.wait_for(), "call wait_for() once after each arrive()"),
        (lambda b: b.wait_for(b.arrive() + 1), "call wait_for() once after each arrive()"),
        (lambda b: (b.arrive(), b.arrive()), "call wait_for() first"),
        (lambda b: (b.arrive(), b.sum(1)), "call wait_for() first"),
        (lambda b: (b.cancel(), b.wait()), "finish it with wait_for()"),
        (lambda b: (b.drop(), b.wait()), "reset it"),
        (lambda b: (b.close(), b.wait()), "open a new one"),
        (lambda b: b.wait(stream=0), "device="),
        (lambda b: b.wait("x" * 1000), "the label"),
        (lambda b: b.wait(timeout=0.01), "rank 1 missing"),
        (lambda b: b.wait(timeout="1s"), "timeout must"),
        (lambda b: b.wait_for_mark(rank=2), "or rank=None"),
        (lambda b: b.broadcast(1, source=2), "source 2"),
        (lambda b: b.channel(1), "more channels"),
        (lambda b: b.split(-1), "colour is -1"),
        (lambda b: b.metrics("all"), "kind is 'all'"),
        (lambda b: b.reset(rank=2), "rank 2"),
        (lambda b: b.reset(ranks=2**40), "ranks is"),
        (lambda b: b.any(), "any()"),
        (lambda b: b.ballot(), "ballot()"),
        (lambda b: b.max(1, limit=1), "max()"),
    ],
)
def test_a_failed_call_names_pythons(daemon, call, advice):
    with (
        muster.Barrier(rank=0, ranks=2, timeout=DEADLINE_S) as barrier,
        pytest.raises((muster.MusterError, TypeError, ValueError)) as raised,
    ):
        call(barrier)
    assert_names(raised.value, advice)


@pytest.mark.parametrize(
    ("variables", "options", "advice"),
    [
        ({}, {}, "give rank= and ranks=,"),
        ({}, {"name": 3}, "name must be a str"),
        ({}, {"job": 3}, "job must be a str"),
        ({}, {"job": "a\0"}, "job has a null"),
        ({}, {"rank": 0, "ranks": 1, "job": ""}, "the job is empty"),
        ({}, {"rank": 0, "ranks": 1, "mode": "peer"}, "open with device="),
        ({}, {"rank": 0, "ranks": 1, "fatal": True, "recover": True}, "fatal and recover"),
        ({"MUSTER_RANK": 0, "MUSTER_RANKS": 1, "WORLD_SIZE": 2}, {}, "give rank= and ranks="),
        (TWO_HOSTS, {}, "set this_host=True to"),
        (NAMED, {"rank": 1}, "set this_host=True to"),
        (NAMED, {"channels": 2}, "set this_host=True to"),
        (NAMED, {}, "'muster exec', or set this_host=True to"),  # The daemon's own refusal.
    ],
)
def test_a_failed_open_names_pythons_arguments(daemon, monkeypatch, variables, options, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises((muster.MusterError, TypeError, ValueError)) as raised:
        muster.Barrier(**options)
    assert_names(raised.value, advice)


@pytest.mark.parametrize(
    "text", ["muster_await() %s", "the option this_host to meet only this host's ranks"]
)
def test_the_users_own_text_is_not_respelled(daemon, text):
    with muster.Barrier(text, job=text, rank=0, ranks=2) as barrier:
        with pytest.raises(muster.TakenError, match=re.escape(f"{text}/{text}")):
            muster.Barrier(text, job=text, rank=0, ranks=2)
        barrier.cancel()
        with pytest.raises(muster.CancelledError, match=re.escape(f"{text}/{text}")):
            barrier.wait()
        barrier.abort(text)
        with pytest.raises(muster.AbortedError) as raised:
            barrier.wait_for()
        assert raised.value.args[0].count(text) == 3
