"""Chaos for a job with no set-up, whose `muster exec` runs its daemons and its private store."""

import os
import random
import signal
import time
from dataclasses import dataclass

from .bare_hosts import BareHost, BareHosts
from .chaos import Chaos, Round
from .puppet import results, wait_all
from .waiting import wait_until

HARMLESS = ["store_kill", "store_kill", "store_stop", "daemon_kill", "daemon_kill", "cut"]
ENDINGS = {"kill": "DIED", "abort": "ABORTED", "login_abort": "ABORTED"}


@dataclass(kw_only=True)
class PrivateStoreChaos(Chaos):
    hosts: BareHosts

    def new_round(self, dice: random.Random) -> Round:
        return PrivateStoreRound(self, dice)


class PrivateStoreRound(Round):
    chaos: PrivateStoreChaos

    def __init__(self, chaos: PrivateStoreChaos, dice: random.Random):
        self.chaos, self.dice, self.hosts = chaos, dice, chaos.hosts
        self.layout = sorted([0, 1, *dice.choices([0, 1], k=dice.randint(0, chaos.most_ranks - 2))])
        self.ranks = self.hosts.srun(chaos.rounds, self.layout)
        self.ledger = chaos.new_ledger(len(self.ranks))
        self.ending, self.victim = dice.choice(list(ENDINGS)), dice.randrange(len(self.ranks))
        self.dead: list[int] = []
        self.make_plan(HARMLESS)
        self.dropper = None

    def start(self) -> None:
        for rank in self.ranks:
            rank.ok("open")
        wait_all(self.ranks)  # A store that is lost before all have joined breaks the barrier.
        self.start_runs()

    def any_host(self) -> BareHost:
        return self.hosts[self.dice.choice(self.layout)]

    def recover(self) -> None:
        self.reach(self.ledger.passed() + 3)

    def store_kill(self) -> None:
        self.hosts[0].kill_one(
            self.hosts[0].stores, self.dice.choice([signal.SIGKILL, signal.SIGTERM])
        )
        self.recover()

    def store_stop(self) -> None:
        (pid,) = wait_until(self.hosts[0].stores)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self.dice.uniform(0, 0.1))
        os.kill(pid, signal.SIGCONT)

    def daemon_kill(self) -> None:
        host = self.any_host()
        host.kill_one(host.daemons, self.dice.choice([signal.SIGKILL, signal.SIGTERM]))
        self.recover()

    def cut(self) -> None:
        self.hosts[1].node.cut(self.dice.choice(["in", "out", "both"]))
        time.sleep(self.dice.uniform(0, 0.1))
        self.hosts[1].node.heal()
        self.recover()

    def login_abort(self) -> None:
        done = self.hosts[2].cli("abort", self.chaos.rounds)
        assert done.returncode == 0, done.stderr

    def check(self) -> None:
        for reply in results(self.runs[rank] for rank in self.waiters()):
            reply.expect(ENDINGS[self.ending], *[f"rank {rank}" for rank in self.dead])
        breaches = self.ledger.breaches()
        assert not breaches, "; ".join(breaches)

    def finish(self) -> None:
        self.chaos.generations += self.ledger.passed()
        for rank in self.ranks:
            rank.close()
        wait_until(lambda: not any(host.daemons() for host in self.hosts), "the daemons to end")
        wait_until(lambda: not any(self.hosts.store_files.iterdir()), "the store file to go")
