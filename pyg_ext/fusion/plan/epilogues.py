"""Merges a pass over nodes into the reduction before it, which saves writing each row out and reading it again."""

from collections.abc import Container

from pyg_ext.fusion.expression.values import Value
from pyg_ext.fusion.plan.stages import Stage
from pyg_ext.kernels.program import Output, Place, Program, Step


def with_epilogue(first: Stage, second: Stage, needed: Container[Value]) -> Stage | None:
    """One stage for both, if they suit. Of the results of `first`, it writes only those that are `needed`."""
    if first.program is None or second.program is None or not _suits(first, second):
        return None
    steps, reads = list(first.program.steps), list(first.reads)
    results: dict[Value, Output] = {}
    for value, (step, place, reducer, empty) in zip(first.writes, first.program.outputs, strict=True):
        if reducer is not None:
            steps.append(Step(reducer, steps[step].axes, (step,) if empty is None else (step, empty)))
        results[value] = Output(step if reducer is None else len(steps) - 1, place)

    moved: list[int] = []  # where each step of `second` is now
    for later in second.program.steps:
        source = second.reads[later.source] if later.op == "load" else None
        if source in results:
            if results[source].place != Place.ROW or steps[results[source].step].axes != later.axes:
                return None
            moved.append(results[source].step)
            continue
        if source is not None:
            reads += [source] * (source not in reads)
            later = later._replace(source=reads.index(source), place=min(later.place, Place.ROW))
        steps.append(later._replace(args=tuple(moved[arg] for arg in later.args)))
        moved.append(len(steps) - 1)

    results = {value: output for value, output in results.items() if value in needed}
    for value, output in zip(second.writes, second.program.outputs, strict=True):
        results[value] = Output(moved[output.step], Place.ROW)
    program = Program(tuple(steps), tuple(results.values()), first.program.heads, first.program.channels)
    return first._replace(program=program, reads=tuple(reads), writes=tuple(results))


def _suits(first: Stage, second: Stage) -> bool:
    before, after = first.program, second.program
    assert before is not None
    assert after is not None
    return (
        first.walk is not None
        and (second.walk, second.columns, second.length) == (None, (), first.walk.num_rows)
        and (before.heads, before.channels) == (after.heads, after.channels)
        and not set(first.writes).isdisjoint(second.reads)
        and all(output.place in (Place.ROW, Place.EDGE) for output in before.outputs)
        and all(output.reducer is None for output in after.outputs)
        and all(step.op not in ("fold", "noise", "column") for step in after.steps)
    )
