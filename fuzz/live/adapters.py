"""Adapters that come and go while requests use them, and what each of those requests may then have got."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import save_file

from creche.engine.models.adapters.reading import WEIGHTS, WRAPPER
from creche.engine.models.adapters.settings import FILE
from creche.engine.models.adapters.targets import all_adaptable
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.sharding import whole
from creche.fuzz.live.target import Target

NAMES = "first", "second", "third"
RANK = 2
STRENGTH = 0.05  # enough to change an answer, and too little to make its logits overflow

Version = str | None  # the path that a name was loaded from, or None while it is not loaded


class Adapters:
    def __init__(self, target: Target, paths: Sequence[str]) -> None:
        self.paths = paths
        self._target = target
        self._versions: dict[str, list[Version]] = {name: [None] for name in NAMES}  # with any on its way
        self._num_settled = dict.fromkeys(NAMES, 1)  # how many of those the server is known to have taken

    def watch(self, name: str) -> Callable[[], Sequence[Version]]:
        """The function returned gives each version that the name may have had since this call."""
        first = self._num_settled[name] - 1
        return lambda: self._versions[name][first:]

    async def change_one(self, rng: random.Random) -> str | None:
        """Load, replace or unload one. Returns what went wrong."""
        name = rng.choice(NAMES)
        others = [version for version in (*self.paths, None) if version != self._versions[name][-1]]
        return await self.put(name, rng.choice(others))

    async def put(self, name: str, version: Version) -> str | None:
        versions = self._versions[name]
        route, body = "/v1/unload_lora_adapter", dict[str, object](lora_name=name)
        if version is not None:
            route = "/v1/load_lora_adapter"
            body |= {"lora_path": version, "load_inplace": versions[-1] is not None}
        versions.append(version)
        try:
            reply = await self._target.http.post(route, json=body)
        except httpx.HTTPError as error:
            return f"{route}: {error!r}"
        if reply.status_code != 200:
            return f"{route} got {reply.status_code}: {reply.text}"
        self._num_settled[name] = len(versions)
        return None


def save_random_adapter(config: ModelConfig, folder: Path, seed: int) -> None:
    """On every projection that can have one, in PEFT's files."""
    rng, tensors = np.random.default_rng(seed), {}
    for part in (part for parts in all_adaptable(config, whole(config)) for part in parts):
        down = rng.normal(0, part.num_inputs**-0.5, (RANK, part.num_inputs))
        up = rng.normal(0, STRENGTH, (part.num_outputs, RANK))
        tensors[f"{WRAPPER}{part.name}.lora_A.weight"] = down.astype(np.float32)
        tensors[f"{WRAPPER}{part.name}.lora_B.weight"] = up.astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    (folder / FILE).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
