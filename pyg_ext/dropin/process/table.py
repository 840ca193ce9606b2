"""The table that ends `pyg-ext run --report`."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyg_ext.dropin.report import Outcome

_MAX_ROWS = 12
_MAX_STOPS = 6
_LATEST_CALLS = 1000
# By a pattern in the reason. The first that matches counts.
_ADVICE = {
    "large enough to gain": "Nothing is wrong. Larger batches would be fused.",
    "needs a tensor of edges": "Apply it to the nodes, before the gather or after the sum, or keep it elementwise.",
    "has an index or options": "Index by one vector of ids from 0 on, and reduce by a sum, mean, maximum or minimum.",
    "runs in a checkpoint": "Move those lines into a module or a public method, and checkpoint that.",
    "hook|explainer": "Remove the hook or the explainer when you are done with it.",
    "decomposed_layers": "Leave decomposed_layers at 1: a fused layer stores no messages.",
    "is overridden|the aggregation is": "Call pyg_ext.accelerate(model) after you change a layer.",
    r"backend\('\w+'\) is in force": "Leave that block.",
    r'need backend\("fused"\)': 'Run the model inside `with pyg_ext.backend("fused"):`.',
    "sorting a new index": "Pass the same index tensor at each call, or use larger batches.",
    "torch.compile|export|trace|torch.func|dispatch mode": "Call the layer outside that tool.",
    "sparse adjacency|edge_index": "Pass the graph as a plain edge_index.",
    "'x' is|floating-point": "Pass floating-point features.",
    "": "See the manual's page on moving from PyG for what is fused.",
}


@dataclass
class Row:
    """All calls of one module. Its time leaves out that of other rows."""

    name: str
    kind: str
    calls: int = 0
    fused_calls: int = 0
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_LATEST_CALLS))
    stops: dict[str, None] = field(default_factory=dict)

    def add(self, seconds: float, outcome: "Outcome | None") -> None:
        self.calls += 1
        self.seconds.append(seconds)
        if outcome is not None:
            self.fused_calls += bool(outcome.fused)
            self.stops.update(dict.fromkeys(outcome.stops))

    def total(self) -> float:
        """From the median, since a first call may compile kernels."""
        return median(self.seconds) * self.calls

    def verdict(self) -> str:
        if not self.fused_calls:
            return "no" if self.stops else "passes no messages"
        if self.fused_calls < self.calls and self.stops:
            return f"in {self.fused_calls:,} calls"
        return "partly" if self.stops else "yes"


def table(rows: Sequence[Row]) -> str:
    if not rows:
        return "pyg_ext: this process called no graph layer."
    rows = sorted(rows, key=Row.total, reverse=True)
    whole = sum(map(Row.total, rows))
    cells = [("Layer", "Class", "Calls", "ms a call", "Share", "Fused")]
    for row in rows[:_MAX_ROWS]:
        figures = f"{row.calls:,}", f"{1000 * median(row.seconds):.2f}", f"{row.total() / whole:.0%}"
        cells.append((row.name, row.kind, *figures, row.verdict()))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["pyg_ext: forward time by layer. A model's row is what it spends outside the other rows."]
    for line in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>>><", widths, strict=True))
        lines.append("  ".join(padded).rstrip())
    if rest := rows[_MAX_ROWS:]:
        lines.append(f"and {len(rest)} more, with {sum(map(Row.total, rest)) / whole:.0%} of the time")
    return "\n".join([*lines, *_what_to_change(rows)])


def _what_to_change(rows: Sequence[Row]) -> list[str]:
    stopped: dict[str, list[str]] = {}
    for row in rows:
        for stop in row.stops:
            stopped.setdefault(stop, []).append(row.name)
    lines = ["", "Not fused, and what to change:"] if stopped else []
    for stop, (first, *others) in list(stopped.items())[:_MAX_STOPS]:
        advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, re.sub(r" at .*:\d+", "", stop)))
        lines += [f"- {first}{f' and {len(others)} more' * bool(others)}: {stop}.", f"  {advice}"]
    return lines
