"""Verdicts, the results file, and its Markdown tables."""

import json
import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .case import Case, Target
from .cases import CASES, GROUPS, STAGES
from .measure import Figures
from .work import CONTENDERS

FORMAT = 1
TITLES = {name: contender.title for name, contender in CONTENDERS.items()} | STAGES
UNITS = {"seconds": 1e3, "bytes": 1e-6, "resident": 1e-6}  # Shown in ms and MB.
MEMORY = {"bytes": "Peak extra memory", "resident": "The process's peak resident memory"}
Record = dict[str, Any]


def verdict(target: Target, figures: Figures) -> Record:
    """A target counts as missed unless our outputs were right, and all whom it names were measured or can't fit."""
    record = target._asdict() | {"value": None, "met": False}
    fitting = [name for name in target.peers if figures.get(name, {}).get("status") != "out of memory"]
    names = target.subject, *(fitting or target.peers)
    if absent := [TITLES[name] for name in names if target.measure not in figures.get(name, {})]:
        return record | {"reason": f"not measured: {', '.join(absent)}"}
    ours, *theirs = (figures[name][target.measure] for name in names)
    if not theirs:
        return record | {"value": ours, "met": ours <= target.factor}
    if not figures[target.subject].get("equal"):
        return record | {"reason": "outputs not equal"}
    ratio = min(theirs) / max(ours, 1 if target.measure == "bytes" else 0)
    return record | {"value": ratio, "met": ratio >= target.factor}


def row(case: Case, figures: Figures, run: str) -> Record:
    targets = [verdict(target, figures) for target in case.targets]
    about = {"group": case.group, "input": case.source.title, "work": case.title, "run": run}
    return about | {"contenders": figures, "targets": targets, "met": all_met(targets)}


def own(targets: list[Record]) -> list[Record]:
    return [target for target in targets if not target.get("pooled")]


def all_met(targets: list[Record]) -> bool:
    return all(target["met"] for target in own(targets))


def means(rows: list[Record]) -> list[Record]:
    """The verdicts on pooled targets. A mean that lacks some of its group's layers counts as missed."""
    pools: dict[tuple[Any, ...], list[float | None]] = {}
    for each in rows:
        for target in each["targets"]:
            if target.get("pooled"):
                key = each["group"], each["input"], target["measure"], *target["peers"], target["factor"]
                pools.setdefault(key, []).append(target["value"])
    verdicts = []
    for (group, source, measure, peer, factor), values in pools.items():
        values, whole = list(filter(None, values)), len({case.title for case in CASES if case.group == group})
        mean = geometric_mean(values) if values else None
        about = {"group": group, "input": source, "measure": measure, "peer": peer, "factor": factor, "value": mean}
        verdicts.append(about | {"layers": f"{len(values)} of {whole}", "met": len(values) == whole and mean >= factor})
    return verdicts


def means_table(verdicts: list[Record]) -> list[str]:
    lines = [["Group", "Input", "Measure", "Against", "Layers", "Geometric mean", "Target"], ["---"] * 7]
    for each in verdicts:
        measure = "memory" if each["measure"] in MEMORY else "time"
        mean = f"{number(each['value'])}×" if each["value"] else ""
        target = f"{each['factor']:g}×, {'met' if each['met'] else '**missed**'}"
        lines.append([each["group"], each["input"], measure, TITLES[each["peer"]], each["layers"], mean, target])
    return as_markdown(lines)


def read(file: Path) -> Record:
    results = json.loads(file.read_text("utf-8"))
    if not isinstance(results, dict) or results.get("format") != FORMAT or "cases" not in results:
        raise ValueError(f"it is not a benchmark's results file of format {FORMAT}")
    return results


def update(file: Path, name: str, measured: Record, run: Record) -> None:
    """Replaces one case whole, since only figures from one run may be compared."""
    old = read(file) if file.exists() else {"runs": {}, "cases": {}}
    rows = old["cases"] | {name: measured}
    rows = {case.name: rows[case.name] for case in CASES if case.name in rows} | rows
    runs = old["runs"] | {measured["run"]: run}
    results = {"format": FORMAT, "runs": {each["run"]: runs[each["run"]] for each in rows.values()}, "cases": rows}
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.part")
    draft.write_text(json.dumps(results, indent=1, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")
    draft.replace(file)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def figure(figures: Record, measure: str) -> str:
    if measure not in figures:
        return figures.get("status", "") if figures.get("status") != "ok" else ""
    value = number(figures[measure] * UNITS[measure])
    if "variant" in figures:
        value += f" ({figures['variant']})"
    return value if figures.get("equal", True) else f"{value} (off by {figures['error']:.1%})"


def outcome(target: Record, figures: Figures) -> str:
    word, value, factor = "met" if target["met"] else "**missed**", target["value"], target["factor"]
    subject = "" if target["subject"] == "ours" else f"{TITLES[target['subject']]}: "
    peers = [TITLES[name] for name in target["peers"]]
    if not peers:
        return f"{subject}at most {number(factor * UNITS[target['measure']])}, {word}"
    if value is None:
        return f"{subject}target {factor:.2g}× against {' / '.join(peers)} ({word}; {target['reason']})"
    against = TITLES[best(target["peers"], figures, target["measure"])]
    ratio = f"{subject}{number(value)}× against {against}"
    return ratio if target.get("pooled") else f"{ratio} (target {factor:.2g}×, {word})"


def shown(targets: list[Record]) -> list[Record]:
    """A pooled target adds its ratio to a row, unless it has none or the row gives that already."""
    given = [(target["measure"], target["peers"]) for target in own(targets)]
    return [
        target
        for target in targets
        if not target.get("pooled") or (target["value"] and (target["measure"], target["peers"]) not in given)
    ]


def best(names: list[str], figures: Figures, measure: str) -> str:
    return min(names, key=lambda name: figures[name].get(measure, math.inf))


def worst_ratios(rows: list[Record], count: int = 10) -> list[str]:
    """Each of our contenders that a target names, against the fastest peer that ran, whether a target names that."""
    ranked = []
    for each in rows:
        figures = {
            name: found for name, found in each["contenders"].items() if "seconds" in found and found.get("equal")
        }
        peers = [name for name in figures if name in CONTENDERS and not CONTENDERS[name].ours]
        for ours in {target["subject"] for target in each["targets"]} & figures.keys() if peers else ():
            peer = best(peers, figures, "seconds")
            work = each["work"] + ("" if ours == "ours" else f"; {TITLES[ours]}")
            times = figure(figures[ours], "seconds"), f"{number(figures[peer]['seconds'] * 1e3)} ({TITLES[peer]})"
            ranked.append((figures[peer]["seconds"] / figures[ours]["seconds"], each["input"], work, *times))
    lines = [[*cells, f"{ratio:.2f}×"] for ratio, *cells in sorted(ranked)[:count]]
    return as_markdown([["Input", "Work", "Ours", "Fastest peer", "Ratio"], ["---", "---", *["---:"] * 3], *lines])


def as_markdown(lines: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in lines]


def summary(name: str, measured: Record) -> str:
    """One case, for the terminal."""
    lines = [f"{name}: {measured['input']}; {measured['work']}"]
    for contender, figures in measured["contenders"].items():
        if figures["status"] == "ok":
            value, _, notes = figure(figures, "seconds").partition(" ")
            found = f"{value} ms {notes}".rstrip()
            found += "".join(f", {number(figures[measure] / 1e6)} MB" for measure in MEMORY if measure in figures)
        else:
            found = f"{figures['status']}: {figures['reason']}"
        lines.append(f"  {TITLES[contender]:32}{found}")
    for target in shown(measured["targets"]):
        plain = outcome(target, measured["contenders"]).replace("*", "")
        lines.append(f"  {'memory' if target['measure'] in MEMORY else 'time'}: {plain}")
    return "\n".join(lines)


def table(rows: list[Record], measure: str) -> list[str]:
    names = [name for name in TITLES if any(name in each["contenders"] for each in rows)]
    names = [name for name in names if measure == "seconds" or CONTENDERS[name].weighed]
    lines = [["Input", "Work", *(TITLES[name] for name in names), "Result"]]
    lines.append(["---", "---", *["---:"] * len(names), "---"])
    for each in rows:
        figures = (figure(each["contenders"].get(name, {}), measure) for name in names)
        targets = (target for target in shown(each["targets"]) if target["measure"] == measure)
        outcomes = (outcome(target, each["contenders"]) for target in targets)
        lines.append([each["input"], each["work"], *figures, "<br>".join(outcomes)])
    return as_markdown(lines)


def setup(run: Record) -> list[str]:
    route = "" if run["backend"] == "auto" else f'; `backend("{run["backend"]}")`'
    lines = [f"- {run['hardware']}; threads: {run['threads']}{route}"]
    if "checkout" in run:
        lines.append(f"- {TITLES['checkout']}: {run['checkout']}")
    for name, found in sorted(run["versions"].items(), key=lambda item: item[0] != "ours"):
        owner = "" if name == "ours" else f"For {TITLES[name]}: "
        lines.append(f"- {owner}" + ", ".join(f"{package} {version}" for package, version in found.items()))
    return lines


def markdown(results: Record) -> str:
    rows = list(results["cases"].values())
    pooled = means(rows)
    targets = [target["met"] for each in rows for target in own(each["targets"])] + [each["met"] for each in pooled]
    lines = [f"{sum(targets)} of {len(targets)} targets are met. Measured on:", ""]
    lines += dict.fromkeys(line for run in results["runs"].values() for line in setup(run))
    lines += ["", "## The worst ratios", "", "Time, in ms:", "", *worst_ratios(rows)]
    if pooled:
        lines += ["", "## Each family's mean", "", *means_table(pooled)]
    for group, title in GROUPS.items():
        if members := [each for each in rows if each["group"] == group]:
            lines += ["", f"## {title}", "", "Time, in ms:", "", *table(members, "seconds")]
        for measure, caption in MEMORY.items():
            if weighed := [each for each in members if any(measure in of for of in each["contenders"].values())]:
                lines += ["", f"{caption}, in MB:", "", *table(weighed, measure)]
    return "\n".join(lines)
