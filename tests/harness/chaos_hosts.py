"""Chaos for a barrier that spans hosts, with faults of their links, clocks, daemons and store.

In a *patient* round, lost_after is far longer than any harmless fault, so the barrier must break
only when it is meant to, and for the right cause. In a *hasty* one it is short, faults overlap and
come while ranks open, and hosts get lost. Then any clear break will do, if the ledger is clean.
"""

import random
import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .chaos import Chaos, Round
from .puppet import Puppet, one_verdict
from .site import Host, Site
from .waiting import wait_until

OF_THE_STORE = ["flush", "script_flush", "store_restart", "stale_restart", "failover", "hang_up"]
HARMLESS = [*OF_THE_STORE, "failover", "cut", "cut", "cut", "delay", "delay", "skew", "skew"]
HARMLESS += ["stop", "daemon_stop", "daemon_restart", "daemon_restart"]
OF_A_RANK = ["kill", "abort", "close"]
OF_A_HOST = ["partition", "daemon_death", "host_death", "store_down", "split_brain"]
PATIENT, HASTY = "10s", "1s"
HASTY_TIMEOUT_MS = 6000
# Dealt like a deck of cards, so that a short run has them all.
ENDINGS = [(PATIENT, ending) for ending in [*OF_A_RANK, "kill"]]
ENDINGS += [(HASTY, ending) for ending in OF_A_RANK + OF_A_HOST]


@dataclass(kw_only=True)
class HostsChaos(Chaos):
    site: Site
    lost_after: str = ""
    names: int = 0
    deck: list[tuple[str, str]] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)
    layout: list[Host] = field(default_factory=list)  # Each rank's host.
    kept: dict[int, Puppet] = field(default_factory=dict)

    def summary(self) -> str:
        return f"{super().summary()}; {dict(self.notes)}"

    def new_round(self, dice: random.Random) -> Round:
        return HostsRound(self, dice)

    def set_lost_after(self, lost_after: str) -> None:
        if lost_after != self.lost_after:
            for host in self.site.hosts:
                host.restart_with(lost_after=lost_after)
        self.lost_after = lost_after


class HostsRound(Round):
    chaos: HostsChaos

    def __init__(self, chaos: HostsChaos, dice: random.Random):
        self.chaos, self.site, self.dice = chaos, chaos.site, dice
        chaos.deck = chaos.deck or dice.sample(ENDINGS, len(ENDINGS))
        lost_after, self.ending = chaos.deck.pop()
        self.is_hasty = lost_after == HASTY
        self.cast()
        chaos.set_lost_after(lost_after)
        self.ledger = chaos.new_ledger(len(self.ranks))
        self.victim = dice.randrange(len(self.ranks))
        self.host = chaos.layout[self.victim]
        self.dead: list[int] = []
        self.spoils_name = False
        self.make_plan(HARMLESS)
        if self.is_hasty and self.ending != "close":  # The last two faults meet.
            self.plan.insert(-1, (self.last, dice.choice(HARMLESS)))
        if self.ending in OF_A_HOST:  # A host whose ranks have all dropped is not missed.
            self.dropper = None

    def cast(self) -> None:
        """Either the last job's survivors open again, or all ranks are new processes."""
        chaos, dice = self.chaos, self.dice
        if not chaos.layout or dice.random() < 0.5:
            for puppet in chaos.kept.values():
                puppet.close()
            hosts = dice.sample(self.site.hosts, dice.randint(2, len(self.site.hosts)))
            more = dice.randint(0, max(0, chaos.most_ranks - len(hosts)))
            chaos.layout, chaos.kept = hosts + dice.choices(hosts, k=more), {}
            dice.shuffle(chaos.layout)
        layout = chaos.layout
        self.ranks = [
            chaos.kept.get(rank)
            or chaos.spawn(
                **host.rank_options(
                    rank, len(layout), layout[:rank].count(host), layout.count(host)
                )
            )
            for rank, host in enumerate(layout)
        ]

    def start(self) -> None:
        first = self.dice.choice([1, 2, 2**32 - self.chaos.gap])
        self.skipped = first - 1
        options: dict[str, Any] = {"job": "chaos", "name": f"step{self.chaos.names}"}
        options |= {"first_generation": first, "timeout_ms": HASTY_TIMEOUT_MS * self.is_hasty}
        for puppet in self.dice.sample(self.ranks, len(self.ranks)):
            puppet.ok("open", **options)
            if self.is_hasty and self.dice.random() < 0.1:
                self.strike(self.dice.choice(HARMLESS))
                self.spoils_name = True
        self.start_runs()

    def strike(self, fault: str) -> None:
        getattr(self, fault)()
        self.chaos.faults[fault] += 1

    def may_break_early(self) -> bool:
        self.chaos.notes["rounds that broke early"] += 1
        return self.is_hasty

    # Harmless faults.

    def any_host(self) -> Host:
        return self.dice.choice(self.chaos.layout)

    def linger(self, most_s: float = 0.05) -> None:
        time.sleep(self.dice.uniform(0, most_s))

    def flush(self) -> None:
        self.site.store.call("FLUSHALL")

    def script_flush(self) -> None:
        self.site.store.call("SCRIPT", "FLUSH")

    def hang_up(self) -> None:
        self.site.store.call("CLIENT", "KILL", "TYPE", self.dice.choice(["normal", "pubsub"]))

    def store_restart(self) -> None:
        self.site.store.kill()
        (self.site.store.folder / "dump.rdb").unlink(missing_ok=True)
        self.site.store.start()

    def stale_restart(self) -> None:
        """From now, or from whenever it last saved, which may be in an earlier job."""
        if self.dice.random() < 0.7:
            self.site.store.call("SAVE")
            self.linger()
        self.site.store.restart()

    def failover(self) -> None:
        self.site.replicate().node.cut()
        self.linger()
        self.chaos.notes["failovers that lost writes"] += self.site.fail_over()

    def cut(self) -> None:
        """What the store loses meanwhile, the others may know and this host not."""
        node = self.any_host().node
        node.cut(self.dice.choice(["in", "out", "both"]))
        self.linger()
        if self.dice.random() < 0.6:
            self.strike(self.dice.choice(OF_THE_STORE))
        self.linger(1 if self.is_hasty else 0.1)
        node.heal()

    def delay(self) -> None:
        """It lasts until the round ends, or the host's next cut."""
        node, seconds = self.any_host().node, self.dice.choice([0.0002, 0.001, 0.003])
        jitter = self.dice.choice([0, seconds])
        if self.site.delay_is_possible():
            node.delay(seconds, jitter)

    def skew(self) -> None:
        host, offset_s = self.any_host(), self.dice.uniform(-10, 10)
        host.set_clock(offset_s)
        for puppet, its_host in zip(self.ranks, self.chaos.layout, strict=True):
            if its_host is host:
                puppet.ok("clock", offset_ns=int(offset_s * 1e9))

    def daemon_stop(self) -> None:
        host = self.any_host()
        host.stop()
        self.linger(1 if self.is_hasty else 0.1)
        host.resume()

    def daemon_restart(self) -> None:
        """A rank must live to hand the barrier back, so a patient round waits for that."""
        host = self.any_host()
        host.kill(self.dice.choice([signal.SIGKILL, signal.SIGTERM]))
        self.linger()
        if self.dice.random() < 0.3:
            self.strike(self.dice.choice(OF_THE_STORE))
        host.start()
        if not self.is_hasty:
            wait_until(lambda: host.barriers(name=f"step{self.chaos.names}"))

    # Faults that lose a host or the store.

    def partition(self) -> None:
        self.host.node.cut(self.dice.choice(["in", "out", "both"]))

    def daemon_death(self) -> None:
        self.host.kill(self.dice.choice([signal.SIGKILL, signal.SIGTERM]))

    def host_death(self) -> None:
        self.host.node.cut()
        self.dead = [rank for rank, host in enumerate(self.chaos.layout) if host is self.host]
        for child in (self.host, *(self.ranks[rank] for rank in self.dead)):
            child.kill()

    def store_down(self) -> None:
        self.site.store.kill()

    def split_brain(self) -> None:
        self.site.replicate().node.cut()
        self.linger()
        self.host.node.heal()
        self.site.split(self.host)

    def close(self) -> None:
        self.runs[self.victim].result()
        self.ranks[self.victim].ok("close")

    # The checks.

    def check(self) -> None:
        waiters = self.waiters()
        errors = {rank: self.runs[rank].result() for rank in waiters}
        if self.dropper is not None:
            self.runs[self.dropper].result()
        breaches = self.ledger.breaches()
        assert not breaches, "; ".join(breaches)

        pages, newest = self.ledger.pages(), self.ledger.passed()
        story = f"after {self.plan} of rank {self.victim}: {errors}, {pages}"
        meant = {"abort": "ABORTED", "close": "LEFT"}.get(self.ending, "DIED")
        codes = {meant, "DIED", "TIMEOUT"} if self.is_hasty else {meant}
        for host in set(self.chaos.layout):
            ranks = [rank for rank in waiters if self.chaos.layout[rank] is host]
            if not ranks:
                continue
            code = errors[ranks[0]].code.removeprefix("MUSTER_E_")
            assert code in codes, story
            # Once all have met, a timeout would be a hang that only the timeout ended.
            assert code != "TIMEOUT" or not newest, story
            puppets = [self.ranks[rank] for rank in ranks]
            verdict = one_verdict(puppets, [self.runs[rank] for rank in ranks], code)
            assert newest <= verdict.generation - self.skipped <= newest + 1, story
            assert self.is_hasty or f"rank {self.victim}" in verdict.error, story

        self.mend()
        for rank in waiters:  # Broken stays broken.
            again = self.ranks[rank].call("wait")
            assert (again.code, again.error) == (errors[rank].code, errors[rank].error), story

    def mend(self) -> None:
        for host in self.site.hosts:
            host.node.heal()
        for child in (self.site.store, *self.site.hosts):
            if not child.is_alive():
                child.start()

    def finish(self) -> None:
        chaos = self.chaos
        chaos.generations += self.ledger.passed()
        # The next job of this name may break with this one, if a host never joined, or if the
        # store goes back to a copy that it made while the ranks opened.
        chaos.names += self.spoils_name or not self.ledger.passed()
        self.ledger.path.unlink()
        chaos.kept = {rank: p for rank, p in enumerate(self.ranks) if rank not in self.dead}
        for rank, puppet in enumerate(self.ranks):
            puppet.close() if rank in self.dead else puppet.ok("close")
