"""`--everything`: the files and flags that turn on all of a spawned server's features at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import attrs
import yaml

from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.options import Options
from creche.fuzz.live.adapters import save_random_adapter
from creche.http.tenants import HEADER

NUM_ADAPTERS = 3
# There are too few blocks, slots, adapter slots and places in the queue, so that requests must share them all.
FLAGS = (
    *("--data-parallel-size", "2", "--speculation", "--enable-lora", "--max-loras", "2"),
    *("--num-gpu-blocks-override", "40", "--preemption-mode", "swap", "--swap-space", "0.05"),
    *("--max-num-seqs", "6", "--max-num-queued-reqs", "24", "--num-scheduler-steps", "8"),
)
GATEWAY_KEY = "gateway"  # no secret: the server is on loopback, and would otherwise have no key at all
TENANTS = (
    {"name": "default", "most_urgent": -100},
    {"name": "heavy", "key": "heavy", "weight": 4, "most_urgent": -100},
    {"name": "cramped", "key": "cramped", "queue_share": 0.15, "most_urgent": -100},
)
CALLERS: tuple[Mapping[str, str], ...] = (
    {},
    {"Authorization": "Bearer heavy"},
    {"Authorization": "Bearer cramped"},
    {HEADER: "guest"},
)


@attrs.frozen
class Extras:
    """What a server has beyond its model, and the traffic should use."""

    flags: Sequence[str] = ()
    api_key: str | None = None
    callers: Sequence[Mapping[str, str]] = ({},)  # the headers by which each tenant is known
    adapter_paths: Sequence[str] = ()


@contextmanager
def everything_for(model: str, api_key: str | None = None) -> Iterator[Extras]:
    config, api_key = find_checkpoint(model, Options(enable_lora=True)).config, api_key or GATEWAY_KEY
    with TemporaryDirectory(prefix="creche-chaos-") as folder:
        (tenants := Path(folder, "tenants.yaml")).write_text(yaml.safe_dump(list(TENANTS)))
        paths = [Path(folder, f"adapter-{number}") for number in range(NUM_ADAPTERS)]
        for seed, path in enumerate(paths):
            save_random_adapter(config, path, seed)
        flags = (*FLAGS, "--tenants", str(tenants), "--api-key", api_key)
        yield Extras(flags, api_key, CALLERS, [str(path) for path in paths])
