"""What the dashboard shows. Its size is bounded, however many requests, tenants and blocks there are."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import attrs

from creche import RequestStatus
from creche.http.service import Service
from creche.nursery import TaskNode

MAX_REQUESTS = 100
MAX_NAMES = 12  # of tenants, and again of adapters
MAX_CHILDREN = 6  # shown for each task in the tree
MAX_CELLS = 512  # in the map of the block pool


def state_of(service: Service, shown: Collection[str]) -> dict[str, object]:
    """`shown` has the serials of rows that the page is holding still, which it needs wherever they rank."""
    always: dict[str, object] = {"name": service.model_name, "phase": service.why_not_ready() or "ready"}
    if (engine := service.engine) is None:
        return always
    status, aging_s = engine.status(), engine.options.priority_aging
    requests = sorted(status.requests, key=lambda r: (r.state != "running", r.priority * aging_s - r.age_s))
    rows = requests[:MAX_REQUESTS] + [r for r in requests[MAX_REQUESTS:] if str(r.serial) in shown]
    adapters = [adapter.name for adapter in status.adapters]
    return always | {
        "status": attrs.evolve(
            status,
            requests=tuple(attrs.evolve(row, state=_state(row)) for row in rows),
            tree=_pruned(status.tree),
            adapters=(),
        ),
        "states": Counter(map(_state, requests)),
        "tenants": _loads(service.tenants.listed, [(r.tenant, r) for r in requests]),
        "adapters": _loads(adapters, [(r.adapter, r) for r in requests if r.adapter]),
        "speculation": engine.options.speculation,
        "pool": [(part.free, part.cached, part.held) for part in engine.pool_map(MAX_CELLS)],
        "history": service.history.report(),
    }


def _state(request: RequestStatus) -> str:
    """To the engine, a request is running as long as it holds blocks, even during a pause."""
    return "paused" if request.waiting_for == "resume" else request.state


def _loads(idle_names: Iterable[str], requests: Sequence[tuple[str, RequestStatus]]) -> dict[str, object]:
    """The requests and blocks of the busiest names, in the order of the names."""
    counts = Counter(dict.fromkeys(idle_names, 0))
    running: Counter[str] = Counter()
    blocks: Counter[str] = Counter()
    for name, request in requests:
        counts[name] += 1
        running[name] += _state(request) == "running"
        blocks[name] += request.num_blocks
    busiest = sorted(counts.most_common(MAX_NAMES))
    rows = [(name, running[name], count - running[name], blocks[name]) for name, count in busiest]
    return {"rows": rows, "num_more": len(counts) - len(rows)}


def _pruned(node: TaskNode) -> TaskNode:
    children = tuple(map(_pruned, node.children[:MAX_CHILDREN]))
    if rest := len(node.children) - len(children):
        children += (TaskNode(f"and {rest} more", ()),)
    return TaskNode(node.name, children)
