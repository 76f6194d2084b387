"""PNG pictures of what a model does."""

import io
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def confusion_picture(counts: NDArray[Any], classes: list[str]) -> bytes:
    """Rows are true classes. Colour is the share of the row, so rare classes show too."""
    side = min(4 + 0.25 * len(classes), 16)
    figure = _figure(side + 1, side)
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", shrink=0.8)
    if len(classes) <= 100:
        style: dict[str, Any] = {"fontsize": 9 if len(classes) <= 30 else 6, "parse_math": False}
        names = [name[:24] for name in classes]
        axes.set_xticks(
            range(len(classes)), names, rotation=90 * (max(map(len, names)) > 2), **style
        )
        axes.set_yticks(range(len(classes)), names, **style)
    if len(classes) <= 30:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            label = str(counts[row, column])
            axes.text(column, row, label, ha="center", va="center", color=colour, fontsize=8)
    accuracy = counts.trace() / counts.sum()
    axes.set(xlabel="predicted", ylabel="true", title=f"Validation accuracy {accuracy:.1%}")
    return _png(figure)


def reconstruction_picture(pairs: NDArray[Any]) -> bytes:
    """`pairs` is 2,N,H,W,C: inputs, then outputs. Both use the inputs' range of values."""
    low, high = pairs[0].min(), pairs[0].max()
    pairs = np.clip((pairs - low) / max(high - low, 1e-12), 0, 1)
    figure = _figure(0.9 * pairs.shape[1] + 0.4, 2.1)
    grid = figure.subplots(2, pairs.shape[1], squeeze=False)
    for row, images, label in zip(grid, pairs, ("input", "output"), strict=True):
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image if image.shape[-1] == 3 else image[..., 0], "gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(label)
    return _png(figure)


def scatter_picture(pairs: NDArray[Any], name: str) -> bytes:
    """`pairs` is N,2: what was predicted, and what is true."""
    figure = _figure(5, 5)
    axes = figure.subplots()
    axes.axline((pairs[0, 1],) * 2, slope=1, color="grey", linewidth=1)
    axes.scatter(pairs[:, 1], pairs[:, 0], s=10, alpha=0.5, linewidths=0)
    axes.set(xlabel="true", ylabel="predicted")
    axes.locator_params(nbins=5)
    axes.set_title(f"{name[:40]}, on the validation split", parse_math=False)
    return _png(figure)


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
