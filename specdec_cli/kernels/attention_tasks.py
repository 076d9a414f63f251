"""Dividing attention into tasks: by groups of tokens, by key heads and, if need be, by a head's queries."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .code import I64, Records, Value, Variable
from .team import Team
from .visibility import TokenGroup, Visibility

TASK_QUERIES = 64  # the most queries in a task, which holds scores for them all
_HEAD_QUERIES = 32  # the most of those that share one head's keys


@dataclass
class AttentionTask:
    """The same queries of one group on each of some neighbouring key heads, whose cells lie side by side.

    A key head's queries are numbered as [token of the batch][query head that shares it], and a task's as
    [key head][query].
    """

    group: Value
    first_head: Value
    heads: Value  # how many key heads
    first_query: Value  # among those of a key head
    head_queries: Value  # how many queries on each key head
    sharing: int  # query heads for each key head

    @property
    def size(self) -> Value:
        return self.heads * self.head_queries

    def locate(self, query: Value) -> tuple[Value, Value]:
        """The token and the query head of one of this task's queries."""
        place = self.first_query + query % self.head_queries
        key_head = self.first_head + query // self.head_queries
        return place // self.sharing, key_head * self.sharing + place % self.sharing


class _Division(NamedTuple):
    """How one group is cut into tasks."""

    queries: Value  # the group's queries on each key head
    task_queries: Value  # how many of those a task takes
    task_heads: Value  # how many key heads a task takes

    def tasks_per_head(self) -> Value:
        return self.queries.ceil_div(self.task_queries)


@contextlib.contextmanager
def tasks(
    team: Team, visibility: Visibility, groups: Records, key_heads: Value, sharing: int
) -> Iterator[AttentionTask]:
    """Form the groups and list their cells, and then run the block once for each task."""
    code = team.code
    team.start_timing()
    group_count = visibility.form_groups(groups, most_tokens=max(_HEAD_QUERIES // sharing, 1))

    def tokens_of(group: Value) -> tuple[Value, Value]:
        first = groups[group].field(TokenGroup.first_token).load(I64)
        count = groups[group].field(TokenGroup.tokens).load(I64)
        return first, count

    def first_task(group: Value) -> Value:
        """The address of the index of the group's first task."""
        return groups[group].field(TokenGroup.first_task)

    def divide(group: Value) -> _Division:
        _, tokens = tokens_of(group)
        queries = tokens * sharing
        # A head's queries are split if they are too many for a task, or if threads would otherwise be idle.
        parts_to_fit = queries.ceil_div(_HEAD_QUERIES)
        parts_for_threads = team.threads.ceil_div(key_heads * group_count)
        task_queries = queries.ceil_div(parts_to_fit.max(parts_for_threads))
        # More heads in a task read the cache in longer stretches, but among many cores some are slower.
        shares = (team.threads > 2).choose(team.threads * 2, team.threads)
        heads_in_share = key_heads // shares
        heads_that_fit = task_queries.like(TASK_QUERIES) // task_queries
        return _Division(queries, task_queries, task_heads=heads_in_share.min(heads_that_fit).max(1))

    # Number the tasks group by group. The record after the last group's gets their count.
    first_task(code.value(0)).store(0)
    with code.loop(group_count) as group:
        division = divide(group)
        next_start = first_task(group + 1)
        start = first_task(group).load(I64)
        next_start.store(start + key_heads.ceil_div(division.task_heads) * division.tasks_per_head())

    with team.prepare(group_count) as group:
        visibility.list_cells(group, *tokens_of(group))

    with team.tasks(first_task(group_count).load(I64), is_timed=True) as task:
        # Skip the groups whose tasks all come before this one.
        found = Variable(code.value(0))
        with code.repeat(lambda: first_task(found.get() + 1).load(I64), task + 1):
            found.set(found.get() + 1)
        group = found.get()
        division = divide(group)
        index = task - first_task(group).load(I64)
        head = index // division.tasks_per_head() * division.task_heads
        query = index % division.tasks_per_head() * division.task_queries
        first_token, _ = tokens_of(group)
        first_query = first_token * sharing + query
        heads = division.task_heads.min(key_heads - head)
        head_queries = division.task_queries.min(division.queries - query)
        yield AttentionTask(group, head, heads, first_query, head_queries, sharing)
