"""Real daemons and real ranks for tests. docs/internals/testing.md shows how to use them."""

from .build import BUILD, MUSTER, MUSTERD, PUPPET, ROOT, program
from .daemon import Daemon
from .ledger import Ledger
from .puppet import Pending, Puppet, Reply, one_verdict, results, wait_all
from .waiting import DEADLINE_S, wait_until

__all__ = [
    "BUILD",
    "DEADLINE_S",
    "MUSTER",
    "MUSTERD",
    "PUPPET",
    "ROOT",
    "Daemon",
    "Ledger",
    "Pending",
    "Puppet",
    "Reply",
    "one_verdict",
    "program",
    "results",
    "wait_all",
    "wait_until",
]
