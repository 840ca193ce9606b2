"""Serves `import torch_scatter` from `pyg_ext.scatter`, where the real one is absent or fails to import."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from pyg_ext.dropin.process.patches import Finder, Patches


def serve_scatter(patches: Patches) -> None:
    patches.add_finder(finder := _ScatterFinder("torch_scatter"))
    patches.callback(finder.withdraw)


class _ScatterFinder(Finder):
    """It is its own loader, since only running the real package tells whether that works."""

    is_trying = False

    def spec(self) -> ModuleSpec | None:
        # PyG picks its routes by this import, and with them the gradients of tied maxima.
        typing = sys.modules.get("torch_geometric.typing")
        if self.is_trying or (typing is not None and not hasattr(typing, "WITH_TORCH_SCATTER")):
            return None
        spec = super().spec() or ModuleSpec(self.name, None, is_package=True)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import gives whatever this leaves in `sys.modules`."""
        sys.modules.pop(self.name, None)
        self.is_trying = True
        try:
            importlib.import_module(self.name)
        except Exception:  # a wheel for another torch raises OSError or RuntimeError
            importlib.import_module("torch_geometric.typing")  # which must choose before there is one to import
            sys.modules.update(importlib.import_module("pyg_ext.scatter").MODULES)
        finally:
            self.is_trying = False

    def withdraw(self) -> None:
        for name, module in getattr(sys.modules.get("pyg_ext.scatter"), "MODULES", {}).items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
