"""The NCCL adapter, on events in the order in which NCCL gives them."""

import itertools

import pytest

from harness.adapters import NCCL_ADAPTER, calls, counters, transfer
from harness.build import program
from harness.watching import watched_jobs

LAUNCH, COLLECTIVE, TRANSFER, KERNEL = 1, 2, 4, 64
ALL_REDUCE = {"type": COLLECTIVE, "function": "AllReduce", "datatype": "ncclFloat32", "count": 256}


class Communicator:
    timer = itertools.count(1)

    def __init__(self, puppet, **init):
        self.puppet = puppet
        reply = puppet.ok("init", **init)
        self.context, self.event_types = reply.context, reply.event_types

    def start(self, **event):
        return self.puppet.ok("start_event", context=self.context, **event).handle

    def stop(self, *handles):
        for handle in filter(None, handles):
            self.puppet.ok("stop_event", handle=handle)

    def launch(self, *events):
        """As NCCL 2.27 does it, which needs a handle for the launch. Gives the events' handles."""
        launch = self.start(type=LAUNCH)
        handles = [self.start(parent=launch, **event) for event in events if launch]
        self.stop(*handles, launch)
        return handles

    def kernel(self, parent, channel=0, start_ns=None):
        start_ns = start_ns or next(self.timer)
        return self.start(type=KERNEL, parent=parent, channel=channel, start_ns=start_ns, thread=1)

    def finalize(self):
        self.puppet.ok("finalize", context=self.context)


@pytest.fixture
def nccl(spawn):
    def start(rank=None, ranks=2, kernels=1):
        env = {"NCCL_PROFILER_PLUGIN": NCCL_ADAPTER, "MUSTER_NCCL_KERNELS": kernels}
        place = {} if rank is None else {"MUSTER_RANK": rank, "MUSTER_RANKS": ranks}
        return spawn(program("nccl_puppet"), env={"MUSTER_JOB": "train", **env, **place})

    return start


def only_rank(daemon):
    (job,) = watched_jobs(daemon)
    (rank,) = job.ranks
    return rank


def test_a_collective_starts_with_its_first_channel_and_ends_with_its_last(daemon, nccl):
    comm = Communicator(nccl(0))
    gather = {**ALL_REDUCE, "function": "AllGather", "datatype": "ncclInt8", "count": 12}
    scatter = {**ALL_REDUCE, "function": "ReduceScatter", "datatype": "Unknown"}
    wide, _ = comm.launch({**ALL_REDUCE, "channels": 2}, gather)
    (last,) = comm.launch(scatter)
    rank = only_rank(daemon)
    assert comm.event_types & KERNEL and counters(rank.groups[0]) == (3, 0, 0)
    assert calls(rank, rank.groups[0]) == [
        ("all_reduce float32", 256),
        ("all_gather bytes", 12),
        ("reduce_scatter", 256),
    ]
    for work, channel, expected in (wide, 0, (3, 1, 0)), (wide, 1, (3, 1, 1)), (last, 0, (3, 3, 3)):
        comm.stop(comm.kernel(work, channel))
        assert counters(only_rank(daemon).groups[0]) == expected


def test_ranks_have_the_jobs_numbers_in_every_communicator(daemon, nccl):
    puppets = [nccl(2, 4), nccl(3, 4)]
    for rank, puppet in enumerate(puppets):
        Communicator(puppet, hash=7, rank=rank, name="tensor")
        Communicator(puppet, hash=8, rank=0, ranks=1)
        Communicator(puppet, hash=0xABC, rank=rank + 2, ranks=4)
    ranks = watched_jobs(daemon)[0].ranks
    assert [rank.rank for rank in ranks] == [2, 3]
    first, second = ([(each.id, each.name, each.size) for each in rank.groups] for rank in ranks)
    assert first == second and [each[1:] for each in first] == [("tensor", 2), ("nccl-00000abc", 4)]


def test_without_a_launcher_the_first_communicator_gives_the_rank(daemon, nccl):
    puppet = nccl()
    Communicator(puppet, rank=5, ranks=8)
    Communicator(puppet, hash=2, rank=1, ranks=2)
    (job,) = watched_jobs(daemon)
    assert (job.size, job.ranks[0].rank, len(job.ranks[0].groups)) == (8, 5, 2)


def test_a_transfer_is_under_way_while_its_kernel_runs(daemon, nccl):
    puppet = nccl(0, 4)
    world, pair = Communicator(puppet, ranks=4), Communicator(puppet, hash=2)
    (receive,) = world.launch({"type": TRANSFER, "function": "Recv", "peer": 3})
    assert transfer(only_rank(daemon)) == ("recv", 3, False)
    kernel = world.kernel(receive)
    assert transfer(only_rank(daemon)) == ("recv", 3, True)
    world.stop(kernel)
    pair.kernel(*pair.launch({"type": TRANSFER, "function": "Send", "peer": 1}))
    assert transfer(only_rank(daemon)) == ("send", -1, True)
    pair.finalize()
    rank = only_rank(daemon)
    assert transfer(rank) == ("send", -1, False) and rank.groups[0].entered == 0


def test_events_after_the_end_touch_no_other_communicator(daemon, nccl):
    puppet = nccl(0)
    Communicator(puppet, hash=9).finalize()  # Unloads the plugin.
    kept, old = Communicator(puppet), Communicator(puppet, hash=2)
    (work,) = old.launch(ALL_REDUCE)
    old.finalize()
    Communicator(puppet, hash=2).launch(ALL_REDUCE)
    old.stop(old.kernel(work))
    assert kept.start(type=128) == kept.kernel(0) == 0
    groups = only_rank(daemon).groups
    assert [(each.is_closed, *counters(each)) for each in groups] == [
        (True, 0, 0, 0),
        (False, 0, 0, 0),
        (False, 1, 0, 0),
    ]


def test_kernels_are_no_longer_believed_once_nccl_reports_an_old_one(daemon, nccl):
    comm = Communicator(nccl(0))
    for work in comm.launch(ALL_REDUCE, ALL_REDUCE):  # One kernel starts both at once.
        comm.stop(comm.kernel(work, start_ns=1000))
    assert only_rank(daemon).notices == []
    comm.stop(comm.kernel(*comm.launch(ALL_REDUCE), start_ns=900))
    comm.stop(comm.kernel(*comm.launch(ALL_REDUCE)))
    rank = only_rank(daemon)
    assert (*counters(rank.groups[0]), rank.groups[0].unseen_end) == (4, 4, 3, 4)
    assert "too early" in rank.notices[0]


@pytest.mark.parametrize("later", [ALL_REDUCE, {"type": TRANSFER, "function": "Send"}])
def test_times_may_go_back_while_nccl_catches_up_with_the_gpu(daemon, nccl, later):
    comm = Communicator(nccl(0))
    (first,), (second,) = comm.launch(ALL_REDUCE), comm.launch(ALL_REDUCE)
    comm.launch(*[later] * 63)
    comm.stop(comm.kernel(first, start_ns=1065), comm.kernel(second, start_ns=1002))
    rank = only_rank(daemon)
    assert (rank.notices, rank.groups[0].finished) == ([], 2)


@pytest.mark.parametrize(("hosts", "counted"), [(4, 4), (2, 2)])
def test_without_kernel_events_replays_count_if_all_ranks_hear_them(daemon, nccl, hosts, counted):
    comm = Communicator(nccl(0, 4, kernels=0), ranks=4, hosts=hosts)
    for sequence in (0, 1, 1, 1):
        comm.launch({**ALL_REDUCE, "sequence": sequence})
    rank = only_rank(daemon)
    assert comm.event_types == LAUNCH | COLLECTIVE | TRANSFER
    assert (*counters(rank.groups[0]), rank.groups[0].unseen_end) == (counted, counted, 0, counted)
    assert ["MUSTER_NCCL_KERNELS=1" in each for each in rank.notices] == [True] * (hosts == 2)


def test_a_wrong_setting_is_told(daemon, nccl):
    Communicator(nccl(0, kernels="yes"))
    assert "MUSTER_NCCL_KERNELS is ignored" in only_rank(daemon).notices[0]


def test_without_a_daemon_no_event_is_asked_for(nccl):
    comm = Communicator(nccl(0))
    assert (comm.event_types, comm.launch(ALL_REDUCE)) == (0, [])
    comm.finalize()
