"""A picture of how a run's loss and validation score moved."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from pyg_ext.training.trainer import Epoch


def curves_figure(histories: Sequence[Sequence[Epoch]], best: Sequence[Epoch], title: str, metric: str) -> Figure:
    """One line a seed, with a dot on the epoch that was kept."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2, sharex=True)
    for history, kept in zip(histories, best, strict=True):
        loss_axes.plot([epoch.number for epoch in history], [epoch.train_loss for epoch in history], linewidth=1)
        scored = [epoch for epoch in history if epoch.valid is not None]
        (line,) = score_axes.plot([epoch.number for epoch in scored], [epoch.valid for epoch in scored], linewidth=1)
        score_axes.plot(kept.number, kept.valid, "o", color=line.get_color(), markeredgecolor="black", zorder=3)
    loss_axes.set(xlabel="epoch", ylabel="training loss")
    score_axes.set(xlabel="epoch", ylabel=f"validation {metric}")
    figure.suptitle(title, parse_math=False)  # It may hold a user's file name.
    return figure
