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
        self.by_index = {value: _reduction_of(value) for value in stage.writes if value.op in (*REDUCERS, "ties")}
        terms = [value.args[0] if value in self.by_index else value for value in stage.writes]
        whole = {value: placeholder(("whole", at), value.length, value.width) for at, value in enumerate(stage.reads)}
        rows = {value: placeholder(at, value.length, value.width) for at, value in enumerate(stage.reads)}
        parts = walk(terms, rows, lambda value: () if value.op == "gather" else operands_of(value))
        gathers = {part: part.with_args([whole[part.args[0]]]) for part in parts if part.op == "gather"}
        terms = simplify(terms, gathers | rows, keeps_taps=False)
        self.launches = Launches(plan_stages(Layout(terms, in_block=True)), [*whole.values(), *rows.values()], terms)
        self.sliced = [at for at, value in enumerate(stage.reads) if value.length != 1 and value in parts]
        self.seeds = {stage.reads.index(part.args[0]) for part in parts if part.op == "noise"}
        slots = [*(cast(IndexSlot, value.detail) for value in gathers), *(each for _, each in self.by_index.values())]
        self.indices = {slot.number for slot in slots}

    def __call__(self, given: Sequence[Tensor], bindings: Bindings, runner: Runner) -> list[Tensor]:
        writes, length = self.stage.writes, bindings.lengths[self.stage.length]
        if runner is eager.run_program:  # a batched result can't be written into a plain tensor
            terms, _ = self._block(given, bindings, runner, 0, length)
            pairs = zip(writes, terms, strict=True)
            return [_reduced(value, term, bindings) if value in self.by_index else term for value, term in pairs]
        kernels = load_kernels(bindings.like.device.type)

        def new(value: Value, reducer: str = "sum") -> Tensor:
            result = kernels.empty_like(bindings.like, bindings.lengths[value.length], value.width)
            return result.fill_(REDUCERS[reducer].start) if value.is_reduction else result

        results = {value: new(value, value.op if value.op in REDUCERS else "sum") for value in writes}
        # Ties are counted beside their extremes, which are found for that alone if nobody asks for them.
        asked = {value.args[2]: results[value] for value in self.by_index if len(value.args) > 2}
        counted = [value for value in writes if value.op == "ties"]
        extremes = {ties: asked[ties] if ties in asked else new(ties, ties.contest[0]) for ties in counted}
        for start in range(0, length, bindings.block):
            terms, ids = self._block(given, bindings, runner, start, min(start + bindings.block, length))
            for (value, result), term in zip(results.items(), terms, strict=True):
                if value in self.by_index:
                    reducer, slot = self.by_index[value]
                    if value in extremes:
                        kernels.accumulate(extremes[value], ids[slot.number].ids, term, reducer, result)
                    elif value.args[-1] not in extremes:
                        kernels.accumulate(result, ids[slot.number].ids, term, reducer)
                elif value.is_reduction:
                    result += term
                else:
                    result[start : start + bindings.block] = term
            del terms, term  # so that the next block gets the same memory
        for value in self.by_index:
            if value.op not in ("sum", "ties"):
                results[value].index_fill_(0, _index_of(value, bindings).unused, _empty_of(value, bindings))
        return list(results.values())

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


def _reduction_of(value: Value) -> tuple[str, IndexSlot]:
    return cast(tuple[str, IndexSlot], value.contest if value.op == "ties" else (value.op, value.index))


def _index_of(value: Value, bindings: Bindings) -> Index:
    return cast(Index, bindings.indices[_reduction_of(value)[1].number])


def _reduced(value: Value, terms: Tensor, bindings: Bindings) -> Tensor:
    """In plain torch."""
    index = _index_of(value, bindings)
    start, ids = terms.new_full((index.num_rows, value.width), _empty_of(value, bindings)), index.ids.long()
    result = eager.reduce_into(start, ids, terms, _reduction_of(value)[0])
    return start.index_add(0, ids, (terms == result[ids]).to(terms.dtype)) if value.op == "ties" else result


def _empty_of(value: Value, bindings: Bindings) -> float:
    """What a reduction gives a row without edges."""
    if value.op in ("sum", "ties"):
        return 0.0
    empty = value.args[1]
    return cast(float, empty.detail) if empty.op == "number" else bindings.numbers[cast(int, empty.detail)]
