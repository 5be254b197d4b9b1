"""Plot a function of the state as a step plot, a heatmap, or panels of slices."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from matplotlib import colormaps, colors, ticker

from costtogo.errors import ModelError, suggest_name
from costtogo.visualization.columns import Column
from costtogo.visualization.style import COLOURS, escape_plot_text, hide_spines

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 4
_MAX_PIXELS, _MAX_MARKERS, _MAX_TICKS = 4_000_000, 60, 16
_SPATIAL_NAMES = ("x", "y", "row", "column")  # preferred for the axes, whatever their range
MISSING_COLOUR = "0.9"


def label_axis(axis: Any, column: Column, levels: np.ndarray | None = None) -> None:
    """Set the label and ticks of `axis` for `column`. With `levels`, positions index into them."""
    axis.set_label_text(escape_plot_text(column.name))
    if levels is None and column.labels is None:
        if column.is_integer:
            axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        return
    values = np.unique(column.values[np.isfinite(column.values)]) if levels is None else levels
    max_ticks = _MAX_TICKS // (2 if column.labels is None else 1)
    tick_indices = np.arange(values.size)[:: -(-values.size // max_ticks) or 1]
    texts = [escape_plot_text(column.format_value(value)) for value in values[tick_indices]]
    is_crowded = axis.axis_name == "x" and sum(map(len, texts)) > 45
    rotation_style = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    )
    axis.set_ticks(
        values[tick_indices] if levels is None else tick_indices, texts, **rotation_style
    )


def draw_steps(x: Column, value_column: Column, ax: Axes) -> None:
    """Draw `value_column` against `x` as a step plot, omitting non-finite values."""
    order = np.argsort(x.values, kind="stable")
    heights = np.where(np.isfinite(value_column.values), value_column.values, np.nan)[order]
    marker_style: dict[str, Any] = (
        {"marker": "o", "markersize": 4} if order.size <= _MAX_MARKERS else {}
    )
    line = "-" if x.labels is None or not marker_style else ""
    ax.plot(
        x.values[order],
        heights,
        linestyle=line,
        drawstyle="steps-mid",
        color=COLOURS[0],
        **marker_style,
    )
    label_axis(ax.xaxis, x)
    label_axis(ax.yaxis, value_column)
    hide_spines(ax)
    annotate_infinite_values(value_column, ax, "not drawn")


def annotate_infinite_values(value_column: Column, ax: Axes, treatment: str) -> None:
    """Append to the x label how many values are infinite, and their `treatment` in the plot."""
    if count := np.count_nonzero(np.isinf(value_column.values)):
        ax.set_xlabel(f"{ax.get_xlabel()}\n({count:,} infinite values are {treatment})")


class ColourScale:
    """The colour map of a column: qualitative for a few labels, and otherwise sequential."""

    def __init__(self, column: Column, limits: tuple[float, float] | None = None) -> None:
        finite = column.values[np.isfinite(column.values)]
        self._column, self._levels = column, None
        palette: Any = colormaps["viridis"]
        if column.labels is not None and finite.size:
            self._levels = np.unique(finite)
            limits, count = (-0.5, self._levels.size - 0.5), self._levels.size
            fits_palette = count <= len(COLOURS)
            palette = (
                colors.ListedColormap(COLOURS[:count]) if fits_palette else palette.resampled(count)
            )
        low, high = limits or ((finite.min(), finite.max()) if finite.size else (0, 1))
        if self._levels is None and column.is_integer and high - low < _MAX_TICKS and not limits:
            low, high, palette = low - 0.5, high + 0.5, palette.resampled(int(high - low) + 1)
        self.style = {
            "cmap": palette.with_extremes(bad=MISSING_COLOUR),
            "norm": colors.Normalize(low, high),
        }

    def to_colour_values(self, values: np.ndarray) -> np.ndarray:
        """Map `values` to the numbers that the colour map expects, with NaN if not finite."""
        colour_values = values if self._levels is None else np.searchsorted(self._levels, values)
        return np.where(np.isfinite(values), colour_values, np.nan)

    def add_colourbar(self, image: Any, ax: Axes) -> None:
        """Add a labelled colour bar for `image` to the right of `ax`."""
        if ax.figure.get_layout_engine() is None and (subplot_spec := ax.get_subplotspec()):
            left, bottom, width, height = subplot_spec.get_position(
                cast("Figure", ax.figure)
            ).bounds
            # No layout engine will reserve space for the colour bar.
            ax.set_position((left, bottom, 0.85 * width, height))
        bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)))
        bar.ax.set_frame_on(False)
        label_axis(bar.ax.yaxis, self._column, self._levels)


def draw_heatmap(
    x: Column,
    y: Column,
    point_values: np.ndarray,
    scale: ColourScale,
    ax: Axes,
    selection: Any = slice(None),
) -> Any:
    """Draw the points in `selection` on axes that span all points. Return the Matplotlib artist."""
    (x_levels, column), (y_levels, row) = (np.unique(c.values, return_inverse=True) for c in (x, y))
    colour_values = scale.to_colour_values(point_values[selection])
    levels: list[Any] = [None, None]
    # Points too sparse for an image are drawn as a scatter plot.
    if x_levels.size * y_levels.size > max(_MAX_PIXELS, 4 * point_values.size):
        coordinates = x.values[selection], y.values[selection]
        image: Any = ax.scatter(
            *coordinates, 4, colour_values, linewidths=0, rasterized=True, **scale.style
        )
    else:
        pixel_values, extent = np.full((y_levels.size, x_levels.size), np.nan), []
        pixel_values[row[selection], column[selection]] = colour_values
        for index, (axis_column, values) in enumerate(((x, x_levels), (y, y_levels))):
            step = np.ptp(values) / (values.size - 1) if values.size > 1 else 1.0
            if axis_column.labels is not None or not np.allclose(np.diff(values) / step, 1):
                levels[index], values, step = values, np.arange(values.size), 1.0
            extent += [values[0] - step / 2, values[-1] + step / 2]
        left, right, bottom, top = extent
        image = ax.imshow(
            pixel_values,
            extent=(left, right, bottom, top),
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            **scale.style,
        )
    label_axis(ax.xaxis, x, levels[0])
    label_axis(ax.yaxis, y, levels[1])
    return image


def find_column_index(columns: Sequence[Column], name: Any) -> int:
    """Return the index in `columns` of the component `name`, which is a column name or an index."""
    names = [column.name for column in columns]
    if name in names:
        return names.index(name)
    if type(name) is int and 0 <= name < len(names):
        return name
    raise ModelError(f"The state has no component {name!r}. {suggest_name(str(name), names)}")


def rank_axis_candidates(
    columns: Sequence[Column], excluded: Container[int | None], levels: Sequence[np.ndarray]
) -> list[int]:
    """Return the indices of the `columns` not in `excluded`, the best for an axis first.

    `levels` holds the distinct values of each column.
    """
    indices = (index for index in range(len(columns)) if index not in excluded)
    return sorted(indices, key=lambda p: (columns[p].name not in _SPATIAL_NAMES, -levels[p].size))


def draw_state_function(
    columns: Sequence[Column],
    value_columns: Sequence[Column],
    ax: Axes,
    x: Any,
    y: Any,
    at: Mapping[Any, Any],
) -> None:
    """Plot `value_columns` over the components `x` and `y`, with those in `at` fixed.

    Each value column gets its own panel. So does each value of the component for which `at` has a
    list, or else up to `MAX_PANELS` values of the remaining component with the most levels. Any
    other component is fixed at its most frequent value.
    """
    fixed_values = {find_column_index(columns, name): value for name, value in at.items()}
    xy_indices = [None if name is None else find_column_index(columns, name) for name in (x, y)]
    if len({*fixed_values, *xy_indices} - {None}) < len(fixed_values) + 2 - xy_indices.count(None):
        raise ModelError(
            f"A component can be on one axis or fixed by `at`, but not both; got x={x!r}, y={y!r}, "
            f"at={dict(at)}."
        )
    levels = [np.unique(column.values) for column in columns]
    free_indices = rank_axis_candidates(columns, {*fixed_values, *xy_indices}, levels)
    unassigned_count = xy_indices.count(None)
    default_axes = sorted(
        index for index in free_indices[:unassigned_count] if levels[index].size > 1
    )
    default_axes = default_axes or (free_indices[:1] if unassigned_count == 2 else [])
    axes = [
        p
        for p in (default_axes.pop(0) if p is None and default_axes else p for p in xy_indices)
        if p is not None
    ]
    if not axes:
        raise ModelError(f"at={dict(at)} fixes every component. Omit one to plot along it.")
    free_indices = [index for index in free_indices if index not in axes and levels[index].size > 1]

    values = {
        index: _parse_slice_values(columns[index], requested)
        for index, requested in fixed_values.items()
    }
    multivalued = [index for index in values if len(values[index]) > 1]
    if len(multivalued) > 1 or any(len(values[index]) > 3 * MAX_PANELS for index in multivalued):
        raise ModelError(
            f"`at` may have a list for one component, of up to {3 * MAX_PANELS} values; got "
            f"{dict(at)}."
        )
    is_selected = np.ones(value_columns[0].values.size, bool)
    for index, component_values in values.items():
        is_selected &= np.isin(columns[index].values, component_values)
    if not is_selected.any():
        raise ModelError(f"No state has {dict(at)}.")
    panel_index = multivalued[0] if multivalued else free_indices.pop(0) if free_indices else None
    for index in free_indices:
        component_values, counts = np.unique(columns[index].values[is_selected], return_counts=True)
        values[index] = component_values[[counts.argmax()]]
        is_selected &= columns[index].values == values[index][0]
    if panel_index is not None and not multivalued:
        component_values = np.unique(columns[panel_index].values[is_selected])
        values[panel_index] = component_values[
            np.unique(np.linspace(0, component_values.size - 1, MAX_PANELS).round().astype(int))
        ]
        is_selected &= np.isin(columns[panel_index].values, values[panel_index])
    slice_labels = [
        _format_assignment(columns[p], values[p][0]) for p in sorted(values) if p != panel_index
    ]
    axis_columns = [columns[index].take(is_selected) for index in axes]
    panels = (
        None
        if panel_index is None
        else (columns[panel_index].take(is_selected), values[panel_index])
    )
    is_stacked = len(value_columns) > 1 and (len(axes) == 1 or panels is not None)
    rows = [
        _draw_panels(axis_columns, value_column.take(is_selected), panels, inset, is_stacked)
        for value_column, inset in zip(
            value_columns, _make_inset_axes(ax, len(value_columns), is_stacked)
        )
    ]
    for above, below in itertools.pairwise(rows if is_stacked else []):
        for upper, lower in zip(above, below):
            _hide_x_labels(upper)
            lower.set_title("")
    if slice_labels:
        ax.set_title(f"{ax.get_title()}\nat {', '.join(slice_labels)}".strip(), size="medium")


def _make_inset_axes(ax: Axes, count: int, is_stacked: bool) -> list[Any]:
    """Return `count` axes inside `ax`, spaced to leave margins for labels and colour bars."""
    if count == 1:
        return [ax]
    ax.set_axis_off()
    if is_stacked:
        return [ax.inset_axes((0, 1 - (n + 1) / count, 1, 1 / count - 0.04)) for n in range(count)]
    row_count = -(-count // 2)
    corners = (divmod(n, 2) for n in range(count))
    height = 1 / row_count - 0.13 * (row_count > 1)
    return [
        ax.inset_axes((0.63 * column, 1 - (row + 1) / row_count, 0.37, height))
        for row, column in corners
    ]


def _parse_slice_values(column: Column, requested: Any) -> np.ndarray:
    slice_values = []
    for value in requested if isinstance(requested, list | range) else [requested]:
        if column.labels is not None and str(value) in column.labels:
            value = column.labels.index(str(value))
        if isinstance(value, str | tuple | None) or not np.any(column.values == value):
            raise ModelError(f"No state has {column.name} = {value!r}.")
        slice_values.append(value)
    return np.array(slice_values, float)


def _format_assignment(column: Column, value: float) -> str:
    return escape_plot_text(f"{column.name} = {column.format_value(value)}")


def _draw_panels(
    axes: list[Column], value_column: Column, panels: Any, ax: Axes, is_row: bool
) -> list[Any]:
    """Draw and return the panels. They are insets of `ax`, so `ax` represents the whole plot."""
    scale, parts = ColourScale(value_column), [(ax, slice(None))]
    if panels is not None:
        panel_column, values = panels
        ax.set_axis_off()
        column_count = (
            len(values) if len(values) <= (MAX_PANELS if is_row else 3) else -(-len(values) // 2)
        )
        row_count, parts = -(-len(values) // column_count), []
        for index, value in enumerate(values):
            row, column = divmod(index, column_count)
            box = (
                column / column_count,
                1 - (row + 1) / row_count,
                0.94 / column_count,
                1 / row_count - 0.08,
            )
            parts.append((panel := ax.inset_axes(box), panel_column.values == value))
            panel.set_title(_format_assignment(panel_column, value), size="small", pad=3)
    for index, (panel, selection) in enumerate(parts):
        if len(axes) == 2:
            image = draw_heatmap(axes[0], axes[1], value_column.values, scale, panel, selection)
        else:
            draw_steps(axes[0].take(selection), value_column.take(selection), panel)
            if index:
                panel.sharex(parts[0][0])
                panel.sharey(parts[0][0])
        if panels is not None and index % column_count:
            panel.set_ylabel("")
            panel.tick_params(labelleft=False)
        if panels is not None and index + column_count < len(parts):
            _hide_x_labels(panel)
    if len(axes) == 2:
        scale.add_colourbar(image, ax)
        annotate_infinite_values(value_column, parts[-1][0], "blank")
    return [panel for panel, _ in parts]


def _hide_x_labels(panel: Axes) -> None:
    panel.set_xlabel("")
    panel.tick_params(labelbottom=False)
