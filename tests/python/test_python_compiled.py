"""Stream calls under torch.compile, with an emulated card and tensors on the CPU.

PyTorch cannot use that card. So the look-up of its current stream is replaced by `at_call`, in
which a test also sees and changes the tensors at the moment when a call is enqueued.
"""

import textwrap

import pytest

from harness.build import EMULATOR
from harness.gpu import VENDOR, only_emulated
from harness.python import TORCH_PYTHON, import_muster, needs, run_ranks

import_muster()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(VENDOR == "hip", reason="no vendor's code is involved"),
    only_emulated,
    needs("torch"),
]

PRELUDE = """
import gc, linecache, weakref, torch, muster
barrier = muster.Barrier("compiled", device=0)
barrier.wait()
at_call = lambda: None
torch._C._cuda_getCurrentRawStream = lambda device: at_call() or 0
"""


@pytest.fixture
def run(daemon, folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATOR))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def run(source):
        program = PRELUDE + textwrap.dedent(source) + "\nprint('done')"
        assert "done" in run_ranks(folder, 1, program, TORCH_PYTHON)[0]

    return run


def test_writes_stay_before_a_wait_and_reads_behind_it(run):
    run("""
        own, theirs, written = torch.zeros(8), torch.zeros(8), []

        def at_call():
            written.append(own[0].item())
            theirs.add_(10)

        @torch.compile(fullgraph=True)
        def step(x):
            before = theirs + x
            own.copy_(x * 2)
            barrier.wait("first", stream="current")
            between = theirs + x
            own.add_(1)
            barrier.arrive(stream="current")
            own.add_(1)
            barrier.wait_for(stream="current")
            return before, between, theirs + x

        assert [each[0].item() for each in step(torch.ones(8))] == [1, 11, 31]
        assert [each[0].item() for each in step(torch.zeros(8))] == [30, 40, 60]
        assert written == [2, 3, 4, 0, 1, 2]
        assert barrier.wait().generation == 6
    """)


def test_a_model_trains_with_any_size_and_waits_only_going_forward(run):
    run("""
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.barrier = barrier
                self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

            def forward(self, x):
                rows = x.shape[0]
                with torch.autocast("cpu"):
                    for layer in self.layers:
                        self.barrier.wait(stream="current", timeout=20)
                        x = layer(x).sin()
                with torch.no_grad():
                    self.barrier.mark("end", stream="current")
                    scale = x.max()
                return x.sum() * scale / rows

        def gradient(model, x):
            model.zero_grad()
            model(x).backward()
            return model.layers[0].weight.grad

        plain = Model()
        compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
        for rows in (2, 3, 5):
            x = torch.rand(rows, 4)
            assert torch.equal(gradient(compiled, x), gradient(plain, x))
        assert barrier.wait().generation == 2 + 3 * 4
    """)


def test_each_barrier_gets_its_own_calls_and_closes_with_its_last_reference(run):
    run("""
        @torch.compile(fullgraph=True, backend="eager")
        def step(some):
            some.wait(stream="current")

        other = muster.Barrier("other", device=0, channels=2)
        for each in (barrier, other, other.channel(1), other, barrier, barrier):
            step(each)
        assert [each.wait().generation for each in (barrier, other, other.channel(1))] == [5, 3, 2]
        reference = weakref.ref(other)
        del other, each
        gc.collect()
        assert reference() is None
    """)


def test_an_error_has_the_line_of_the_call(run):
    run("""
        @torch.compile(fullgraph=True, backend="eager")
        def step():
            barrier.wait(stream="current")

        step()
        barrier.abort()
        try:
            while True:
                step()
        except muster.AbortedError as error:
            assert error.filename == __file__
            assert linecache.getline(__file__, error.lineno).strip().startswith("barrier.wait(")
    """)


def test_a_call_that_no_graph_can_hold_breaks_the_graph_or_is_refused(run):
    run("""
        def inner(x):
            barrier.wait(stream="current")
            return x + 1

        def checkpointed(x):
            return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)

        def with_address(x):
            barrier.wait(stream=0)
            return x + 1

        def on_the_host(x):
            return x + barrier.wait().generation * 0 + 1

        for function in (inner, checkpointed, with_address, on_the_host):
            assert torch.compile(function, backend="eager")(torch.ones(1)).item() == 2
        assert barrier.wait().generation == 6

        for function, advice in ((checkpointed, "move it out"), (with_address, 'stream="current"')):
            torch.compiler.reset()
            try:
                torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1))
                raise AssertionError(function)
            except RuntimeError as error:
                assert advice in str(error), error
        assert barrier.wait().generation == 7
    """)
