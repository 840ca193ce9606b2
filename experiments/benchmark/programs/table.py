"""The results as Markdown, with their targets."""

from statistics import geometric_mean

from experiments.benchmark.report import Record, as_markdown, number

from .race import FLOAT64_TOLERANCE, LOSS_STEPS, TOLERANCE

CORA = "cora"  # the group of PyG's examples on Cora
HEADER = ["Program", "Data", "Timed", "Stock, ms", "Ours, ms", "Ratio", f"Loss at step {LOSS_STEPS}: stock", "Ours"]
HEADER += ["Largest gap"]
_OWN_TARGETS = {"gcn.py": 6, "ogb/main_pyg.py": 2}


def ratio(row: Record) -> float | None:
    stock, ours = row["stock"].get("seconds"), row["ours"].get("seconds")
    return stock / ours if stock and ours else None


def is_sound(row: Record) -> bool:
    """Whether it ran under pyg_ext, and followed stock's losses if there are any."""
    is_rounding = row.get("float64_gap") is not None and row["float64_gap"] <= FLOAT64_TOLERANCE
    return row["ours"]["status"] == "ok" and ((row["gap"] or 0) <= TOLERANCE or is_rounding)


def cells(name: str, row: Record) -> list[str]:
    sides = row["stock"], row["ours"]
    times = [number(1e3 * side["seconds"]) if "seconds" in side else "fails" * ("reason" in side) for side in sides]
    losses = ["" if not side["losses"] else _loss(side["losses"][-1]) for side in sides]
    gap = _gap(row["gap"]) + (f" (float64: {_gap(row['float64_gap']) or 'fails'})" if "float64_gap" in row else "")
    gain = "" if ratio(row) is None else f"{number(ratio(row))}×"
    return [
        f"`{name}`",
        row["data"],
        row["unit"],
        *times,
        gain,
        *losses,
        gap if is_sound(row) else f"**{gap or 'none'}**",
    ]


def _gap(value: float | None) -> str:
    return "" if value is None else f"{value:.0e}" if value else "0"


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:#.6g}"


def targets(rows: Record) -> list[str]:
    ratios = {name: found for name, row in rows.items() if (found := ratio(row))}
    cora = {name: found for name, found in ratios.items() if rows[name]["group"] == CORA}
    lines = []
    for title, chosen, mean, least in [("programs", ratios, 3, 1 / 1.1), ("examples on Cora", cora, 4, 1.5)]:
        if chosen:
            worst = min(chosen, key=chosen.__getitem__)
            lines.append((f"All {len(chosen)} {title}, geometric mean", geometric_mean(chosen.values()), mean))
            lines.append((f"The least of those, `{worst}`", chosen[worst], least))
    lines += [(f"`{name}`", ratios[name], factor) for name, factor in _OWN_TARGETS.items() if name in ratios]
    verdicts = [
        [title, f"{number(found)}×", f"{factor:.2g}×", "met" if found >= factor else "**missed**"]
        for title, found, factor in lines
    ]
    return as_markdown([["Work", "Ratio", "Target", ""], ["---", "---:", "---:", "---"], *verdicts]) if lines else []


def markdown(results: Record) -> str:
    rows = results["programs"]
    runs = dict.fromkeys(row["run"] for row in rows.values())
    rule = ["---"] * 3 + ["---:"] * (len(HEADER) - 3)
    table = as_markdown([HEADER, rule, *(cells(name, row) for name, row in rows.items())])
    return "\n".join([*(f"Measured on {run}." for run in runs), "", *targets(rows), "", *table])
