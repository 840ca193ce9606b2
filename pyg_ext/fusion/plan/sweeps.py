"""Runs a network on one block of rows after another, so that its wide values stay in the cache, or fit at all."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyg_ext.fusion.expression.rewrites import simplify
from pyg_ext.fusion.expression.values import Value, placeholder, walk
from pyg_ext.fusion.plan.index import Index
from pyg_ext.fusion.plan.launches import Bindings, Launches, Order, Runner
from pyg_ext.fusion.plan.networks import operands_of
from pyg_ext.fusion.plan.stages import IndexSlot, Layout, Stage, plan_stages
from pyg_ext.fusion.routing import current_route, load_kernels
from pyg_ext.kernels import eager
from pyg_ext.kernels.program import REDUCERS

_CPU_BLOCK_BYTES = 1 << 20  # of the widest value; a core's share of a few such stays in its own cache
_GPU_BLOCK_BYTES = 1 << 28
_MIN_BLOCK = 512  # rows, or a weight's gradient would cost more to add up than to compute
_TENSORS_IN_A_MODEL = 32  # of edges × width, that stock keeps for backward over a few layers


def takes_blocks(device: torch.device, num_bytes: int) -> bool:
    """Whether a network whose values have this size runs in blocks. On a GPU they save only memory."""
    if device.type != "cuda" or current_route() == "fused":
        return True
    return num_bytes * _TENSORS_IN_A_MODEL > torch.cuda.get_device_properties(device).total_memory


def block_length(width: int, like: Tensor) -> int:
    """A power of two, which `Sweep` needs for dropout."""
    size = _CPU_BLOCK_BYTES * max(torch.get_num_threads() // 2, 1) if like.is_cpu else _GPU_BLOCK_BYTES
    return 1 << max(size // (width * like.element_size()), _MIN_BLOCK).bit_length() - 1


class _Slice(NamedTuple):
    """An index within a block, where the edges are only ever taken in the order of their ids."""

    ids: Tensor

    def in_order_of(self, walk: None) -> Tensor:
        return self.ids


class Sweep:
    """Runs a stage that is one. A block gives its rows of each result, or its terms of each reduction."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        terms = [value.args[0] if value.op in REDUCERS else value for value in stage.writes]
        whole = {value: placeholder(("whole", at), value.length, value.width) for at, value in enumerate(stage.reads)}
        rows = {value: placeholder(at, value.length, value.width) for at, value in enumerate(stage.reads)}
        parts = walk(terms, rows, lambda value: () if value.op == "gather" else operands_of(value))
        gathers = {part: part.with_args([whole[part.args[0]]]) for part in parts if part.op == "gather"}
        terms = simplify(terms, gathers | rows, keeps_taps=False)
        self.launches = Launches(plan_stages(Layout(terms, in_block=True)), [*whole.values(), *rows.values()], terms)
        self.sliced = [at for at, value in enumerate(stage.reads) if value.length != 1 and value in parts]
        self.seeds = {stage.reads.index(part.args[0]) for part in parts if part.op == "noise"}
        ends = [*gathers, *(value for value in stage.writes if value.op in REDUCERS)]
        self.indices = {cast(IndexSlot, value.detail).number for value in ends}

    def __call__(self, given: Sequence[Tensor], bindings: Bindings, runner: Runner) -> list[Tensor]:
        writes, length = self.stage.writes, bindings.lengths[self.stage.length]
        if runner is eager.run_program:  # a batched result can't be written into a plain tensor
            terms, ids = self._block(given, bindings, runner, 0, length)
            return [_reduced(value, term, ids, bindings) for value, term in zip(writes, terms, strict=True)]
        kernels = load_kernels(bindings.like.device.type)
        results = [kernels.empty_like(bindings.like, bindings.lengths[value.length], value.width) for value in writes]
        for value, result in zip(writes, results, strict=True):
            if value.is_reduction:
                result.fill_(REDUCERS.get(value.op, REDUCERS["sum"]).start)
        for start in range(0, length, bindings.block):
            terms, ids = self._block(given, bindings, runner, start, min(start + bindings.block, length))
            for value, result, term in zip(writes, results, terms, strict=True):
                if value.op in REDUCERS:
                    kernels.accumulate(result, ids[cast(IndexSlot, value.detail).number].ids, term, value.op)
                elif value.is_reduction:
                    result += term
                else:
                    result[start : start + bindings.block] = term
            del terms, term  # so that the next block gets the same memory
        return [_finished(value, result, bindings) for value, result in zip(writes, results, strict=True)]

    def _block(
        self, given: Sequence[Tensor], bindings: Bindings, runner: Runner, start: int, stop: int
    ) -> tuple[list[Tensor], dict[int, _Slice]]:
        rows, lengths = list(given), list(bindings.lengths)
        lengths[self.stage.length] = stop - start
        for at in self.sliced:
            rows[at] = given[at][start:stop]
        for at in self.seeds:  # the hash takes an edge's id xor the first seed, and its id here is that xor `start`
            rows[at] = torch.cat([given[at][:, :1] ^ start, given[at][:, 1:]], 1)
        ids = {number: _Slice(bindings.indices[number].in_order_of(None)[start:stop]) for number in self.indices}
        within = bindings._replace(lengths=lengths, indices=cast(Sequence[Order], ids))
        return self.launches.run(within, [*given, *rows], runner), ids


def _reduced(value: Value, terms: Tensor, ids: dict[int, _Slice], bindings: Bindings) -> Tensor:
    if value.op not in REDUCERS:
        return terms
    start = terms.new_full((bindings.lengths[value.length], value.width), _empty_of(value, bindings))
    return eager.reduce_into(start, ids[cast(IndexSlot, value.detail).number].ids.long(), terms, value.op)


def _finished(value: Value, result: Tensor, bindings: Bindings) -> Tensor:
    if value.op not in REDUCERS or value.op == "sum":
        return result
    index = cast(Index, bindings.indices[cast(IndexSlot, value.detail).number])
    return result.index_fill_(0, index.unused, _empty_of(value, bindings))


def _empty_of(value: Value, bindings: Bindings) -> float:
    """What a reduction gives a row without edges."""
    if value.op == "sum":
        return 0.0
    empty = value.args[1]
    return cast(float, empty.detail) if empty.op == "number" else bindings.numbers[cast(int, empty.detail)]
