"""Draws a preview's panels with matplotlib, which is optional. It leaves pyplot alone."""

from __future__ import annotations

import io
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from damacy.errors import printable
from damacy.training.preview.panels import Panel, Shown, Values

_COLUMNS = 6
_MOST_PANELS = 8
_MOST_CURVES = 16
_INCHES = 2.1  # of a picture's width
_MOST_PIXELS = 512  # along a side; a longer one is thinned out
_CAPTION_LETTERS = 30  # in a line
_GREY = colormaps["gray"].with_extremes(bad="#2b5d9b")  # NaN is blue
_TEXT: dict[str, Any] = {"fontsize": 8, "parse_math": False}  # a name may hold a dollar sign


class PreviewFigure(Figure):
    """A notebook shows it whether or not pyplot is set up."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()


def draw_figure(shown: Shown) -> PreviewFigure:
    """A column for each sample and a row for each panel. More samples go in further blocks."""
    labelled = [panel for panel in shown.panels if panel.labels][: _MOST_PANELS // 2]
    plain = [panel for panel in shown.panels if not panel.labels][: _MOST_PANELS - len(labelled)]
    panels, blocks = plain + labelled, -(-len(shown.captions) // _COLUMNS)
    columns, heights = -(-len(shown.captions) // blocks), [_height(panel) for panel in panels]
    size = columns * _INCHES + 0.6, blocks * (sum(heights) * _INCHES + 0.7)
    figure = PreviewFigure(size, dpi=110, layout="constrained")
    grid = figure.add_gridspec(blocks * len(panels), columns, height_ratios=heights * blocks)
    for row, panel in enumerate(panels):
        low, high = _range_of(panel)
        for sample, caption in enumerate(shown.captions):
            block, column = divmod(sample, columns)
            axes = figure.add_subplot(grid[block * len(panels) + row, column])
            (_draw_plane if panel.is_plane else _draw_curves)(axes, panel, sample, low, high)
            if column == 0:
                has_greys = panel.is_plane and not panel.labels
                title = panel.title + f"\n{low:.4g} to {high:.4g}" * has_greys
                axes.set_ylabel(_wrapped(title, round(_CAPTION_LETTERS * heights[row])), **_TEXT)
            if row == len(panels) - 1:
                axes.set_xlabel(_wrapped(caption, _CAPTION_LETTERS), **_TEXT)
    if left_out := len(shown.panels) - len(panels):
        figure.suptitle(f"{left_out} more rows are not shown", **_TEXT)
    return figure


def _wrapped(text: str, letters: int) -> str:
    lines = printable(text).splitlines()
    return "\n".join(textwrap.fill(line, letters, max_lines=3) for line in lines)


def _height(panel: Panel) -> float:
    """Over the width. A plane that is longer or flatter than this is stretched."""
    if not panel.is_plane:
        return 0.6
    rows, columns = (panel.labels or panel.values)[0].shape[:2]
    return float(np.clip(rows / columns, 0.5, 1.5))


def _range_of(panel: Panel) -> tuple[float, float]:
    """One for all samples, so that a source that is scaled wrongly stands out."""
    values = np.concatenate([[], *(each[np.isfinite(each)] for each in panel.values)])
    if not len(values):
        return 0.0, 1.0
    low, high = np.percentile(values, [0.5, 99.5])
    return (low, high) if panel.is_plane and low < high else (values.min(), values.max())


def _draw_plane(axes: Any, panel: Panel, sample: int, low: float, high: float) -> None:
    rows, columns = (panel.labels or panel.values)[sample].shape[:2]
    thinned = np.s_[:: -(-rows // _MOST_PIXELS), :: -(-columns // _MOST_PIXELS)]
    options = {"interpolation": "nearest", "aspect": "auto"}
    axes.set(xticks=[], yticks=[], facecolor="black", box_aspect=_height(panel))
    if panel.values:
        values = panel.values[sample][thinned]
        scaled = ((values - low) / (high - low or 1)).clip(0, 1)
        if values.ndim == 3:
            axes.imshow(np.nan_to_num(scaled[..., :3]), **options)
        else:
            axes.imshow(scaled, cmap=_GREY, vmin=0, vmax=1, **options)
    if panel.labels:
        axes.imshow(_coloured(panel.labels[sample][thinned], bool(panel.values)), **options)


def _coloured(labels: Values, is_over_image: bool) -> Values:
    """A colour for each value, the same in all samples; none for 0, and white below it."""
    # Steps of the golden ratio keep the hues of neighbouring values far apart.
    hue = labels.astype(np.int64).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) / 2.0**64
    colours = hsv_to_rgb(np.dstack([hue, 0.85 * (labels > 0), np.ones(labels.shape)]))
    around = np.pad(labels, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    is_outline = (labels != neighbours).any(axis=0)
    opacity = np.where(is_outline, 0.85, 0.3) if is_over_image else 1
    return np.dstack([colours, opacity * (labels != 0)])


def _draw_curves(axes: Any, panel: Panel, sample: int, low: float, high: float) -> None:
    values = panel.values[sample]
    if not values.ndim:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, f"{values:.6g}", ha="center", va="center", **_TEXT)
        return
    axes.plot(values.reshape(len(values), -1)[:, :_MOST_CURVES], linewidth=1)
    axes.tick_params(labelsize=7)
    if margin := (high - low) / 20:
        axes.set_ylim(low - margin, high + margin)
