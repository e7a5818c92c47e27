"""A run's learning curves."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def save_curves(history: list[dict[str, float]], metric: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for ax, column in zip(figure.subplots(1, 2), ("train_loss", f"validation_{metric}"), strict=True):
        ax.plot([row["epoch"] for row in history], [row[column] for row in history], marker=".")
        ax.set(xlabel="epoch", ylabel=column.replace("_", " "))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
