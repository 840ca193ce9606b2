"""The rule for a concatenation along the edges, as when a layer appends a message for each node to itself.

Each part is computed for all rows, with its first or last row standing in outside its own, and each row picks its part.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from pyg_ext.fusion.capture.lazy import Lazy
from pyg_ext.fusion.capture.rules import row_shape, value_of
from pyg_ext.fusion.capture.tape import Tape, Unfused
from pyg_ext.fusion.expression.columns import by_parts
from pyg_ext.fusion.expression.rewrites import BY_ELEMENT, is_wide
from pyg_ext.fusion.expression.values import Value, gather, where
from pyg_ext.fusion.plan.index import Index
from pyg_ext.fusion.plan.operands import Operand, input_of
from pyg_ext.fusion.routing import generates

_MAX_PARTS = 3
_WITHIN_A_ROW = {*BY_ELEMENT, "spread", "repeat"}


def append_rows(tape: Tape, tensors: Sequence[Tensor], lead: Lazy, dtype: torch.dtype) -> Tensor:
    """`lead` is one of `tensors`, with a value for each edge."""
    axis, device = lead.recording.axis, lead.device
    fits = all(row_shape(x.shape, axis) == row_shape(lead.shape, axis) and x.device == device for x in tensors)
    if not (fits and is_wide(lead.recording.value) and len(tensors) <= _MAX_PARTS and generates(device)):
        raise Unfused
    tape.materialize([x for x in tensors if isinstance(x, Lazy) and not x.recording.value.per_edge])
    values = [value_of(tape, x, x.shape, axis, device, False) for x in tensors]
    *starts, length = accumulate((x.size(axis) for x in tensors), initial=0)
    extensions = [_Extension(tape, start, length, device) for start in starts]

    def picked(*parts: Value) -> Value:
        result = extensions[0].of(parts[0])
        for extension, part in zip(extensions[1:], parts[1:], strict=True):
            result = where(extension.has_started, extension.of(part), result)
        return result

    result = tape.wrap(
        by_parts(picked, values), (*lead.shape[:axis], length, *lead.shape[axis + 1 :]), axis, dtype, device
    )
    tape.edge_counts.add(length)
    return result


class _Extension:
    """Moves values to the rows from `start` on, of `length` rows."""

    def __init__(self, tape: Tape, start: int, length: int, device: torch.device) -> None:
        self.tape, self.start, self.length, self.device = tape, start, length, device
        self._values: dict[Value, Value] = {}
        self._indices: dict[Index | int, Index] = {}

    @functools.cached_property
    def has_started(self) -> Value:
        flags = torch.ones(self.length, 1, dtype=torch.float32, device=self.device)
        flags[: self.start] = 0
        return input_of(Operand(flags))

    def of(self, value: Value) -> Value:
        if value not in self._values:
            self._values[value] = self._extend(value)
        return self._values[value]

    def _extend(self, value: Value) -> Value:
        if value.length == 1:
            return value
        if not is_wide(value):  # it is stored already, or cheap to store
            return gather(value, self._index(value.length))
        if value.op == "gather" and isinstance(value.index, Index):
            return gather(value.args[0], self._index(value.index))
        if value.op not in _WITHIN_A_ROW:
            raise Unfused
        return Value(value.op, [self.of(arg) for arg in value.args], self.length, value.width)

    def _index(self, old: Index | int) -> Index:
        """A number stands for the index that names so many rows in turn."""
        if old not in self._indices:
            ids = old.ids if isinstance(old, Index) else torch.arange(old, dtype=torch.int32, device=self.device)
            padded = torch.cat([ids[:1].expand(self.start), ids, ids[-1:].expand(self.length - self.start - len(ids))])
            index = self.tape.watch.index(padded, old.num_rows if isinstance(old, Index) else old)
            if index is None:
                raise Unfused
            self._indices[old] = index
            self.tape.log.indices.append(index)
        return self._indices[old]
