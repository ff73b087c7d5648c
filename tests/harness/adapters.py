"""The adapters for NCCL and MPI, and what they have logged."""

from .build import BUILD
from .puppet import Reply

NCCL_ADAPTER = BUILD / "adapters/libmuster-nccl.so"
MPI_ADAPTER = BUILD / "adapters/libmuster-mpi.so"


def calls(rank: Reply, group: Reply) -> list[tuple[str, int]]:
    """The label and count of each collective in the group's log."""
    labels = [rank.sites[site - 1].label if site else "" for site in group.sites]
    return list(zip(labels, group.counts, strict=True))


def counters(group: Reply) -> tuple[int, int, int]:
    return group.entered, group.started, group.finished


def transfer(rank: Reply) -> tuple[str, int, bool]:
    newest = rank.transfer
    return rank.sites[newest.site - 1].label, newest.peer, newest.is_under_way
