"""Notices each module's first call, and has its model accelerated then.

That is the latest moment: until then, code that builds, initialises or scripts a model sees the classes that it wrote.
"""

import functools
import os
import sys
import warnings
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from pyg_ext.dropin.process.children import REPORT
from pyg_ext.dropin.process.patches import Patches

if TYPE_CHECKING:
    from pyg_ext.dropin.process.registry import Registry


def patch(patches: Patches) -> None:
    """This runs as torch's import ends, where PyG or one of its companions may be half imported, so it needs none."""
    run, seen = Module._call_impl, dict[int, object]()
    stopwatch = None
    if role := os.environ.get(REPORT):
        from pyg_ext.dropin.process.stopwatch import Stopwatch

        os.environ[REPORT] = "child"
        stopwatch = Stopwatch(patches, is_script=role == "script")

    @functools.cache
    def registry() -> "Registry":
        # A program that does without PyG should not hear what importing it warns of.
        with nullcontext() if "torch_geometric" in sys.modules else warnings.catch_warnings(record=True):
            from pyg_ext.dropin.process.registry import Registry
        return Registry(patches, seen, stopwatch)

    def call(self: Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or id(self) in seen or _is_being_traced():
            return run(self, *args, **kwargs)
        stock = type(self)
        registry().notice(self, sys._getframe(1))
        # The new class captures from its `__call__` on. One of the user's own has run by now, and must not run twice.
        if type(self) is not stock and stock.__call__ is Module.__call__:
            return self(*args, **kwargs)
        return run(self, *args, **kwargs)

    # torch.fx and dynamo remember `__call__` and put it back, and a global hook would count as watching every module.
    patches.set(Module, "_call_impl", call)


def _is_being_traced() -> bool:
    from pyg_ext import internals

    return torch.jit.is_tracing() or internals.is_dynamo_watching() or internals.is_exporting()
