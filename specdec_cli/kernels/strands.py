"""Dividing a matrix into tasks that follow its strands, and putting their results back in row order."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .code import F32, Value, vector
from .panel import joined
from .team import Team
from .tile import Tile

TASK_ROWS = 128  # at most


class Task(NamedTuple):
    group: Value
    row: Value  # the first of the first strand
    gap: Value  # rows from one strand to the next
    tiles: Value


@contextlib.contextmanager
def tasks(team: Team, tile: Tile, rows: Value, row_bytes: int, groups: Value) -> Iterator[Task]:
    """For each group, runs of tiles along the strands, and then singly the tiles that are left over."""
    whole = rows // tile.rows
    # Strands a round number of bytes apart would crowd a few sets of the L1 cache; an odd count spreads them.
    crowded = (whole * (tile.strand_rows * row_bytes) % 1024).equals(0) & (whole % 2).equals(0)
    stranded = crowded.choose(whole - 1, whole).max(0)
    # Claiming a task stalls the CPU, so tasks are as large as still leaves each thread several.
    size = (groups * whole // (team.threads * 4)).max(1).min(TASK_ROWS // tile.rows)
    runs = stranded.ceil_div(size)
    each = runs + rows.ceil_div(tile.rows) - stranded
    with team.tasks(groups * each) as task:
        index = task % each
        is_run = index < runs
        yield Task(
            group=task // each,
            row=is_run.choose(index * size * tile.strand_rows, (stranded + index - runs) * tile.rows),
            gap=is_run.choose(stranded, 1) * tile.strand_rows,
            tiles=is_run.choose(size.min(stranded - index * size), 1),
        )


def scatter(tile: Tile, task: Task, sums: Value, tile_bytes: Value, output: Value) -> None:
    """Move one token's sums, which lie tile by tile, to their rows."""
    size = tile.strand_rows
    for group in sums.code.groups(task.tiles, 4):  # wider stores, as they wait for another core's cache
        vectors = [(sums + index * tile_bytes).load(vector(F32, tile.rows)) for index in group]
        together = joined((vectors * 4)[:4])
        for strand in range(tile.strands):
            lanes = [at * tile.rows + strand * size + row for at in range(len(group)) for row in range(size)]
            (output + (task.gap * strand + group[0] * size) * 4).store(together.shuffle(lanes))
