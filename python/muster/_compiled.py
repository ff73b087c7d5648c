"""Stream calls under torch.compile(fullgraph=True). Imported only while torch.compile traces one.

Inside one graph, the compiler moves writes to the graph's inputs to its end, and reads to wherever
their values are needed. No kind of custom operator prevents both. So the graph is split at each
stream call, as PyTorch splits it for DDP, and the user's backend compiles each piece alone.

This uses private parts of Dynamo. Where those differ, compiling fails: no call is left out.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch._dynamo.backends import distributed
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstantVariable
from torch._guards import TracingContext, detect_fake_mode
from torch.fx.passes.split_module import split_module

from . import _diagnostics, _gpu, _native

_CALL = "muster_call"  # The key in the meta of a stream call's node.


def add_to_graph(
    barrier: _native.Handle,
    method: str,
    arguments: tuple[object, ...],
    stream: object,
    keywords: dict[str, object],
) -> bool:
    """False: the graph broke here, so the caller is running as plain Python and makes the call."""
    is_added = False
    comptime(_add_node)  # It reads the arguments, and sets is_added.
    return is_added


def _stream_call() -> None:
    """The target of a stream call's node, which does nothing while the pieces are compiled."""


def _add_node(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    output, given = tracer.output, tracer.symbolic_locals
    if why := _obstacle(tracer):
        context.graph_break(f"a stream call of a muster.Barrier {why}")
    barrier = given["barrier"].realize()
    install_guard(barrier.source.make_guard(GuardBuilder.ID_MATCH))
    method, arguments, keywords = (
        given[name].as_python_constant() for name in ("method", "arguments", "keywords")
    )
    node = output.create_proxy("call_function", _stream_call, (), {}).node
    node.meta[_CALL] = _bind(barrier.value, method, arguments, keywords)
    if getattr(output.compiler_fn, "func", None) is not _compile_in_pieces:
        output.compiler_fn = partial(_compile_in_pieces, output.compiler_fn)
    given["is_added"] = ConstantVariable.create(True)


def _obstacle(tracer: Any) -> str | None:
    output, given = tracer.output, tracer.symbolic_locals
    if output.export:
        return "cannot be exported"
    if not output.root_tx.one_graph:
        return "ends the graph"
    if output.current_tracer is not output.root_tracer:
        return "cannot be inside a checkpoint, a torch.cond or an autograd.Function; move it out"
    streams = [each.realize() for each in tracer.symbolic_stream_state.cur_stream_stack]
    stream = given["stream"].realize()
    is_current = any(stream is each for each in streams) or (
        isinstance(stream, ConstantVariable) and stream.value == _gpu.CURRENT_STREAM
    )
    if len(streams) > 1 or not is_current:
        return 'must have stream="current"; choose the stream outside the compiled function'
    if not (given["arguments"].is_python_constant() and given["keywords"].is_python_constant()):
        return "takes only constants; give a str as the label, and a number as the timeout"
    return None


def _bind(
    barrier: _native.Handle, method: str, arguments: tuple[object, ...], keywords: dict[str, object]
) -> Callable[[], None]:
    """The call that is being traced, made from a frame that has the user's file and line."""
    stack = TracingContext.extract_stack()
    site = next(frame for frame in reversed(stack) if _diagnostics.site_file(frame.filename))
    source = "\n" * ((site.lineno or 1) - 1) + "lambda call, barrier: call(barrier)"
    from_site = eval(compile(source, site.filename, "eval"))
    native = getattr(_native.Handle, method)
    reference = weakref.ref(barrier)  # Compiled code is cached, and must not keep a barrier open.

    def call(barrier: _native.Handle) -> None:
        native(barrier, *arguments, stream=_gpu.CURRENT_STREAM, **keywords)

    return lambda: from_site(call, reference())


def _compile_in_pieces(backend: Any, whole: Any, inputs: list[Any]) -> Any:
    places, piece = {}, 0
    for node in whole.graph.nodes:  # A call gets a piece of its own.
        piece += _CALL in node.meta
        places[node] = piece
        piece += _CALL in node.meta
    split = split_module(whole, whole, places.__getitem__, keep_original_order=True)
    distributed.propagate_dynamo_source(whole, split)
    distributed.propagate_metadata(whole, split)

    calls = {}
    for node in split.graph.find_nodes(op="call_module"):
        for inner in split.get_submodule(node.target).graph.nodes:
            if _CALL in inner.meta:
                calls[node] = inner.meta[_CALL]
    for node in calls:
        node.op, node.target, node.args = "call_function", _stream_call, ()
    fake_mode = detect_fake_mode(inputs) or TracingContext.get().fake_mode
    distributed.SubmodCompiler(split, backend, fake_mode).run(*inputs)
    for node, call in calls.items():
        node.target = call
    split.recompile()
    return split
