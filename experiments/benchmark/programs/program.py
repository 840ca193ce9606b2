"""What a folder's programs are: each script in it, or the entries of its `programs.json`."""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Program:
    name: str
    script: str  # this and `cwd` are relative to the folder
    arguments: list[str] = field(default_factory=list)
    cwd: str = "."
    environment: dict[str, str] = field(default_factory=dict)
    steps: int = 1  # optimiser steps that are timed as one, such as those of an epoch
    data: str = ""  # for the table, as is the rest
    unit: str = "step"
    group: str = ""


def read_programs(folder: Path) -> list[Program]:
    if not (listing := folder / "programs.json").exists():
        return [Program(script.name, script.name) for script in sorted(folder.glob("*.py"))]
    try:
        programs = [Program(name, **entry) for name, entry in json.loads(listing.read_bytes()).items()]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{listing} must map each name to the fields of a program: {error}") from error
    for program in programs:
        if not (folder / program.script).is_file():
            raise ValueError(f"{listing} names {program.script}, which is no file")
    return programs
