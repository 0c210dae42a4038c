"""A sweep at a glance: its mean over prompts, with a row for each site."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from circuit_claims.lab.display import Cell, Part, Row, Rows, counted
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.request import Position

MOST_ROWS, MOST_COLUMNS = 40, 16
_MOST_HEADS = 32
_SITES = {"features": "feature", "heads": "head", "resid": "stream entering", "mlp": "MLP"}
Values = NDArray[np.floating]


def table(grid: Grid, values: Values, what: str) -> list[Part]:
    """`values` has the sweep's four axes."""
    means = values.mean(0).reshape(len(grid.sites), -1)
    away = means - np.median(means)
    shades = away / (np.abs(away).max() or 1)
    over = f", as a mean over {counted(len(grid.prompts), 'prompt')}" if len(grid.prompts) > 1 else ""

    def cell(site: int, column: int) -> Cell:
        return Cell(f"{means[site, column]:.2f}", float(shades[site, column]))

    columns, shared = _columns(grid)
    title = f"{what}{over}{''.join(f', at {each}' for each in shared)}:"
    groups = grid.groups()
    place = {group[0]: site for site, group in enumerate(groups) if len(group) == 1}
    layers, heads = (sorted({pair[axis] for pair in place}) for axis in (0, 1))
    is_a_map = len(place) == len(groups) == len(layers) * len(heads) and 1 < len(heads) <= _MOST_HEADS
    if grid.heads and len(columns) == 1 and is_a_map:
        by_layer: list[Row] = [[str(layer), *(cell(place[layer, h], 0) for h in heads)] for layer in layers]
        return [title, Rows(["layer / head", *map(str, heads)], by_layer)]

    sites, chosen = _furthest(np.abs(away).max(1), MOST_ROWS), _furthest(np.abs(away).max(0), MOST_COLUMNS)
    rows: list[Row] = [[_site(grid, groups[site]), *(cell(site, c) for c in chosen)] for site in sites]
    parts: list[Part] = [title, Rows([_SITES[grid.site_name], *(columns[c] for c in chosen)], rows)]
    for kept, whole, noun in ((sites, groups, "rows"), (chosen, columns, "columns")):
        if len(kept) < len(whole):
            parts.append(
                f"These are the {len(kept)} of {len(whole):,} {noun} that go furthest from the median."
            )
    return parts


def _furthest(distances: Values, most: int) -> list[int]:
    """In their own order."""
    return sorted(np.argsort(-distances, kind="stable")[:most].tolist())


def _columns(grid: Grid) -> tuple[list[str], list[str]]:
    """What tells each column from the others, and what they all share."""
    positions = [f"position {position!r}" for position in grid.positions]
    amounts = [f"{'scale' if grid.scales else 'value'} {amount:g}" for amount in grid.scales or grid.values]
    varied = [axis for axis in (positions, amounts) if len(axis) > 1]
    shared = [axis[0] for axis in (positions, amounts) if len(axis) == 1]
    return [", ".join(each) for each in product(*varied)], shared


def _position(position: Position) -> str:
    if isinstance(position, tuple):
        return ":".join("" if end is None else str(end) for end in position)
    return repr(position)


def _site(grid: Grid, group: tuple[tuple[int, int], ...]) -> str:
    if grid.resid or grid.mlp:
        return f"layer {group[0][0]}"
    names = [f"{layer}{'.' if grid.heads else '/'}{index}" for layer, index in group[:3]]
    return " ".join(names) + (f" and {len(group) - 3} more" if len(group) > 3 else "")
