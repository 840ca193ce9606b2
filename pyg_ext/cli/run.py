"""`pyg-ext run`. A new Python runs the script, so its arguments, tracebacks and exit status are Python's own."""

import os
import subprocess
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from pyg_ext.dropin.process import children

# Whatever follows the script is the script's.
SETTINGS = {"allow_interspersed_args": False}
OWNS_PROCESS = "the command has the process to itself"


def run(
    context: typer.Context,
    script: Annotated[str, Argument(help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed to it as they are.")] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    report: Annotated[
        bool, Option("--report", help="End with each layer's time, whether it was fused, and what to change.")
    ] = False,
) -> None:
    """Run a PyG program unchanged, with fused layers and our loaders."""
    environment = dict(os.environ)
    children.add_to(environment)
    if report:
        environment[children.REPORT] = "script"
    is_unbuffered = getattr(sys.__stdout__, "write_through", False)  # as torchrun starts its ranks
    command = [sys.executable, *["-u"] * is_unbuffered, *["-m"] * module, script, *(arguments or [])]
    if context.obj == OWNS_PROCESS and os.name == "posix":  # signals and the process id then are the script's too
        os.execve(sys.executable, command, environment)
    raise typer.Exit(subprocess.call(command, env=environment))
