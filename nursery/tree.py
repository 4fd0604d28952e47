"""A snapshot of the live task tree."""

from collections.abc import Iterable

import attrs
import trio


@attrs.frozen
class TaskNode:
    name: str
    children: tuple["TaskNode", ...]


def snapshot(name: str, nurseries: Iterable[trio.Nursery]) -> TaskNode:
    # trio keeps a nursery's tasks in a set; sorting makes two snapshots comparable.
    tasks = sorted((task for nursery in nurseries for task in nursery.child_tasks), key=lambda t: t.name)
    return TaskNode(name, tuple(snapshot(task.name, task.child_nurseries) for task in tasks))
