"""The promises hold through kills, stops, delays, aborts, clock steps and daemon restarts, and
across hosts also through faults of their links and their store."""

import pytest

from harness.chaos import Chaos
from harness.chaos_hosts import HostsChaos
from harness.chaos_private import PrivateStoreChaos
from harness.site import clocks_can_be_set


def test_the_promises_hold_in_chaos(daemon, spawn, new_ledger, pytestconfig):
    generations, faults, ranks, seed = (
        pytestconfig.getoption(f"chaos_{name}")
        for name in ("generations", "faults", "ranks", "seed")
    )
    chaos = Chaos(daemon, spawn, new_ledger, seed, ranks, gap=generations // faults + 1)
    chaos.run(generations, faults)
    print(chaos.summary())


def test_chaos_catches_a_planted_early_pass(daemon, spawn, new_ledger):
    chaos = Chaos(daemon, spawn, new_ledger, seed=1, most_ranks=3, gap=100, plant="early_pass")
    with pytest.raises(AssertionError, match="passed early"):
        chaos.run(generations=10_000, faults=10)


@pytest.fixture
def hosts_chaos(site, spawn, new_ledger):
    hosts = site.add_hosts(3, has_own_clock=clocks_can_be_set())
    return lambda **options: HostsChaos(hosts[0], spawn, new_ledger, site=site, gap=20, **options)


def test_the_promises_are_kept_across_hosts(hosts_chaos, pytestconfig):
    faults, ranks, seed = (
        pytestconfig.getoption(f"chaos_{name}") for name in ("host_faults", "ranks", "seed")
    )
    chaos = hosts_chaos(seed=seed, most_ranks=ranks)
    chaos.run(generations=10 * faults, faults=faults)
    print(chaos.summary())


def test_the_promises_are_kept_with_a_private_store(bare_hosts, spawn, new_ledger, pytestconfig):
    faults, ranks, seed = (
        pytestconfig.getoption(f"chaos_{name}") for name in ("host_faults", "ranks", "seed")
    )
    chaos = PrivateStoreChaos(None, spawn, new_ledger, seed, ranks, gap=20, hosts=bare_hosts)
    chaos.run(generations=5 * faults, faults=faults // 2)
    print(chaos.summary())


def test_chaos_across_hosts_catches_a_planted_early_pass(hosts_chaos):
    chaos = hosts_chaos(seed=1, most_ranks=3, plant="early_pass")
    with pytest.raises(AssertionError, match="passed early"):
        chaos.run(generations=1000, faults=10)
