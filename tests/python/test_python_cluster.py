"""PyTorch on two hosts, which are two daemons on this machine."""

import re
from contextlib import ExitStack

import pytest

from harness import DEADLINE_S, wait_until
from harness.build import MUSTER, ROOT
from harness.python import TORCH_PYTHON, finish, free_port, import_muster, needs, script, started

import_muster()
pytestmark = needs("torch")


def torchrun_on(hosts, *program, meeting=None):
    """Two ranks on each, where the nodes spell the master differently. Gives all their output."""
    port = free_port()
    torchrun = [TORCH_PYTHON, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    with ExitStack() as stack:
        nodes = []
        for node, (host, master) in enumerate(zip(hosts, ["localhost", "127.0.0.1"], strict=True)):
            static = [f"--master-addr={master}", f"--master-port={port}", f"--node-rank={node}"]
            command = [*torchrun, *(meeting or static), *program]
            nodes.append(stack.enter_context(started(*command, MUSTER_SOCKET=host.socket)))
        return "".join(map(finish, nodes))


def test_the_example_trains_under_torchrun_with_two_nodes(start_hosts, store):
    output = torchrun_on(start_hosts(2), ROOT / "examples/train.py", "--steps=10")
    assert output.count("finished step 10") == 4
    assert ":merge:" in store.call("KEYS", "*:merge:*")


def test_two_nodes_in_containers_share_one_daemon(start_hosts):
    output = torchrun_on(start_hosts(1) * 2, ROOT / "examples/train.py", "--steps=3")
    assert output.count("finished step 3") == 4


def test_a_restart_that_only_one_node_counts_is_one_new_job(start_hosts, folder):
    source = """
        import os, sys, time, muster
        is_first = not os.path.exists(f"{sys.argv[1]}/failed")
        barrier = muster.Barrier(timeout=120)
        generation = barrier.wait().generation
        if is_first and barrier.rank == 3:
            open(f"{sys.argv[1]}/failed", "w").close()
            sys.exit(1)
        while is_first:
            time.sleep(1)
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        os.write(1, f"<{generation} {barrier.sum(1)} {restarts}>".encode())
    """
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    meeting += ["--local-addr=127.0.0.1", "--max-restarts=1", "--monitor-interval=0.1"]
    output = torchrun_on(start_hosts(2), script(folder, source), folder, meeting=meeting)
    assert sorted(re.findall(r"<(\d \d) \d>", output)) == ["1 4"] * 4, output


def test_any_group_may_span_hosts(start_hosts, folder):
    source = """
        import torch.distributed as dist, muster, muster.torch

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        world = dist.new_group(backend="muster")
        dist.barrier(group=world)
        info = world.muster_barrier.info()
        assert (info.rank, info.ranks, info.host_ranks) == (rank, 4, 2), info
        assert world.muster_barrier.sum(rank) == 6
        muster.torch.monitored_barrier(timeout=60)

        for backend in ("muster", "gloo"):
            for split in ([[0, 1], [2, 3]], [[0, 3], [1, 2]]):
                pairs = [dist.new_group(pair, backend=backend) for pair in split]
                pair = pairs[rank in split[1]]
                muster.torch.monitored_barrier(pair, timeout=60)
                if backend == "muster":
                    assert pair.muster_barrier.sum(rank) == sum(split[rank in split[1]])
        dist.barrier(group=world)
        print("done")
    """
    assert torchrun_on(start_hosts(2), script(folder, source)).count("done") == 4


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_torchrun_needs_no_set_up_under_muster_exec(bare_hosts, folder, rendezvous):
    source = """
        import os, sys, time, torch, torch.distributed as dist, muster
        dist.init_process_group("gloo")
        pair = muster.Barrier(timeout=120).split(dist.get_rank() % 2)
        os.write(1, f"<{pair.sum(dist.get_rank())}>".encode())
        while dist.get_rank() == 3 and not os.path.exists(f"{sys.argv[1]}/go"):
            time.sleep(0.05)
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    *hosts, login = bare_hosts
    first = hosts[0].node.address
    with ExitStack() as stack:
        nodes = []
        for node, host in enumerate(hosts):
            command = [*host.node.enter, MUSTER, "exec", "--", TORCH_PYTHON]
            command += ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node=2"]
            if rendezvous == "static":
                command += [f"--master_addr={first}", "--node-rank", node]
            else:
                command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={first}"]
                command += [f"--local-addr={host.node.address}"]
            command += [script(folder, source), folder]
            nodes.append(
                stack.enter_context(started(*command, **host.env, GLOO_SOCKET_IFNAME="eth0"))
            )
        late = r"rank 3 on \S+ has not entered it"
        wait_until(lambda: re.search(late, login.cli("why").stdout), timeout=4 * DEADLINE_S)
        (folder / "go").touch()
        output = "".join(map(finish, nodes))
    assert sorted(re.findall(r"<\d>", output)) == ["<2>", "<2>", "<4>", "<4>"], output
    wait_until(lambda: not any(bare_hosts.store_files.iterdir()))
