"""The training example on two hosts, which are two daemons on this machine."""

import socket
from contextlib import ExitStack

from harness.build import ROOT
from harness.python import TORCH_PYTHON, finish, import_muster, needs, started

import_muster()
pytestmark = needs("torch")


def test_the_example_trains_under_torchrun_with_two_nodes(start_hosts, store):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [TORCH_PYTHON, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    example = [ROOT / "examples/train.py", "--steps=10"]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(*torchrun, f"--node-rank={node}", *example, MUSTER_SOCKET=host.socket)
            )
            for node, host in enumerate(start_hosts(2))
        ]
        output = "".join(map(finish, nodes))
    assert output.count("finished step 10") == 4
    assert ":run:" in store.call("KEYS", "*:run:*")
