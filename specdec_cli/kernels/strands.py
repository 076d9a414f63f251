"""Dividing a matrix into tasks that follow its strands, and putting their results back in row order.

With two strands and tiles of four rows, a matrix of 14 rows is divided like this:

    row    0 1 2 3 4 5 | 6 7 8 9 10 11 | 12 13
    tile   a a b b c c | a a b b  c  c |  d  d
           strand 0      strand 1        left over
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .code import F32, Value, vector
from .panel import joined
from .team import Team
from .tile import Tile

TASK_ROWS = 128  # the most rows that one task takes


class Task(NamedTuple):
    group: Value  # the index of the group of products
    row: Value  # the task's first row in the first strand
    gap: Value  # rows from one strand to the next
    tiles: Value  # how many


@contextlib.contextmanager
def tasks(team: Team, tile: Tile, rows: Value, row_bytes: int, groups: Value) -> Iterator[Task]:
    """Run the block once for each task.

    Each group has tasks that take a run of tiles along the strands, and then one for each tile left over.
    """
    whole_tiles = rows // tile.rows
    # Strands a round number of bytes apart would crowd a few sets of the L1 cache; an odd count spreads them.
    strand_bytes = whole_tiles * (tile.strand_rows * row_bytes)
    is_crowded = (strand_bytes % 1024).equals(0) & (whole_tiles % 2).equals(0)
    stranded_tiles = is_crowded.choose(whole_tiles - 1, whole_tiles).max(0)
    # Claiming a task stalls the CPU, so runs are as long as they can be while each thread still gets several.
    run_tiles = (groups * whole_tiles // (team.threads * 4)).max(1).min(TASK_ROWS // tile.rows)
    runs = stranded_tiles.ceil_div(run_tiles)
    tasks_per_group = runs + rows.ceil_div(tile.rows) - stranded_tiles
    with team.tasks(groups * tasks_per_group) as task:
        index = task % tasks_per_group
        is_run = index < runs
        group = task // tasks_per_group
        run_row = index * run_tiles * tile.strand_rows
        leftover_row = (stranded_tiles + index - runs) * tile.rows
        yield Task(
            group=group,
            row=is_run.choose(run_row, leftover_row),
            gap=is_run.choose(stranded_tiles, 1) * tile.strand_rows,
            tiles=is_run.choose(run_tiles.min(stranded_tiles - index * run_tiles), 1),
        )


def scatter(tile: Tile, task: Task, sums: Value, tile_bytes: Value, output: Value) -> None:
    """Move one product's sums from [tile][strand][row] to their places in its output row."""
    rows = tile.strand_rows
    # A store may wait for another core's cache, so four tiles go together in fewer and wider stores.
    for tiles in sums.code.bundles(task.tiles, 4):
        vectors = [(sums + index * tile_bytes).load(vector(F32, tile.rows)) for index in tiles]
        together = joined((vectors * 4)[:4])  # repeats fill up a bundle of fewer than four
        for strand in range(tile.strands):
            starts = [index * tile.rows + strand * rows for index in range(len(tiles))]
            lanes = [start + row for start in starts for row in range(rows)]
            destination = output + (task.gap * strand + tiles[0] * rows) * 4
            destination.store(together.shuffle(lanes))
