"""The objects of torch and PyG live to the end, and searching them for garbage would be a third of a short run."""

import gc
import sys
from importlib import import_module


def import_libraries() -> None:
    """Import torch and PyG with the collector paused, and have it pass over their objects from then on."""
    if "torch_geometric" in sys.modules or not gc.isenabled():  # Then the process is not only the command's.
        return
    gc.disable()
    try:
        import_module("torch_geometric")
        gc.freeze()
    finally:
        gc.enable()
