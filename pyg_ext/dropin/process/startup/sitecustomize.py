"""Python runs this as it starts. It installs pyg_ext, and then runs the `sitecustomize` that it hides, if any."""

import os
import sys


def _start():  # type: ignore[no-untyped-def]  # noqa: ANN202 (a child may be a Python of any age)
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if os.environ.get("PYG_EXT_PREFIX") == sys.prefix:  # another environment may lack what we need
        sys.path.insert(0, os.path.normpath(os.path.join(folder, *[os.pardir] * 4)))  # the parent's copy
        try:
            import pyg_ext
        finally:
            del sys.path[0]
        pyg_ext.install()

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()
