"""Joins the start of a trace that stopped early to the rest of a real call, for planning.

A trainer's fused loss may end the trace after the whole decoder has been traced. That decoder will run as a pipelined
graph, so it must be planned from its graph's ops, and not from the kernels that a real call shows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from fxsplit.capture.audit.provenance import Call
from fxsplit.capture.program import Program, copy_node, info, origin


def spliced(stopped: Program, observed: Program) -> Program:
    """``observed``, with the traced ops in place of its own up to the end of the main submodule, if there is one."""
    main = _main_call(stopped)
    if main is None or not (rest := _after(observed, main)):
        return observed
    graph, copies, tensors = Graph(), dict[Node, Node](), dict(stopped.tensors)
    left_out = set(_after(stopped, main))
    for node in stopped.graph.nodes:
        if node not in left_out and (node.op != "get_attr" or node.users.keys() - left_out):
            copy_node(graph, node, copies)
    named = {(node.op, node.target): node for node in graph.nodes if node.op != "call_function"}
    latest = {str(info(node)): node for node in graph.nodes if "tensor" in node.meta}
    end = _end(stopped, main)
    calls, shift = {call.name: call for call in stopped.calls if call.position <= end}, end - _end(observed, main)
    calls |= {
        call.name: replace(call, position=call.position + shift) for call in observed.calls if call.name not in calls
    }

    for node in rest:
        for operand in (each for each in node.all_input_nodes if each not in copies):
            name = str(operand.target)
            if operand.op == "get_attr" and tensors.get(name) is not observed.tensors[name]:
                tensors[name := f"observed{name}" if name in tensors else name] = observed.tensors[str(operand.target)]
            # Only its size matters to the planner, so any earlier tensor like it will do.
            same = named.get((operand.op, name)) or (operand.op != "get_attr" and latest.get(str(info(operand))))
            if same:
                copies[operand] = same
            elif operand.op == "get_attr":
                copy_node(graph, operand, copies).target = name
            else:
                return observed  # The trace had guessed other shapes.
        new, where = copy_node(graph, node, copies), origin(node)
        new.meta["origin"] = replace(
            where,
            position=where.position + shift,
            calls=tuple(calls[call.name] for call in where.calls),
            checkpoint=None if where.checkpoint is None else where.checkpoint + shift,
        )
    inside = {call for node in stopped.ops if main in (own := origin(node).calls) for call in own[own.index(main) :]}
    return replace(
        observed,
        graph=graph,
        tensors={str(node.target): tensors[str(node.target)] for node in graph.find_nodes(op="get_attr")},
        constants=stopped.constants,
        calls=tuple(calls.values()),
        fallback_reasons=(
            replace(observed.fallback_reasons[0], calls=tuple(call for call in calls.values() if call not in inside)),
        ),
    )


def _main_call(stopped: Program) -> Call | None:
    """The outermost call that was traced to its end with no fallback reason, and has most of the weights reached."""
    unsure = {call for reason in stopped.fallback_reasons for call in reason.calls}
    unsure.update(call for node in stopped.ops[-1:] for call in origin(node).calls)
    half_bytes = sum(tensor.nbytes for tensor in stopped.tensors.values()) / 2
    sure = (call for call in stopped.calls if call not in unsure and next(call.module.children(), None) is not None)
    return next((call for call in sure if sum(each.nbytes for each in call.module.parameters()) > half_bytes), None)


def _end(program: Program, call: Call) -> int:
    """The position of the last op of ``call``, or of the call of that name."""
    own = (where for where in map(origin, reversed(program.ops)) if call.name in (each.name for each in where.calls))
    return next((where.position for where in own), -1)


def _after(program: Program, call: Call) -> Sequence[Node]:
    """The ops that follow ``call``, and the output; none if it made no op."""
    end = _end(program, call)
    return [*(node for node in program.ops if origin(node).position > end), program.output] if end >= 0 else []
