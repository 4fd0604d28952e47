"""4-bit checkpoints, in speed and memory: python bench/packed.py

Packs SmolLM2-360M in AWQ's format with groups of 64, by plain rounding, and races it against its 16-bit
original. Then serves a Llama 3.1 8B AWQ with made-up weights.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

import trio
from compare import spread
from llama_8b import SHAPE
from peers import creche_command, folder_of
from race import MODELS
from safetensors.torch import load_file, save_file
from servers import open_server

from creche.bench.presets import fresh, single

AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
LLAMA_8B = SHAPE | {
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192},
    "quantization_config": AWQ | {"group_size": 128},
}


def words(values):
    """From [rows, columns] to int32 [rows, columns / 8]."""
    eights = values.int().unflatten(1, (-1, 8))
    return sum(eights[..., column] << 4 * place for column, place in enumerate([0, 4, 1, 5, 2, 6, 3, 7]))


def pack(source, target, group_size=64):
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(name).float().T.unflatten(0, (-1, group_size))
        scales = ((groups.amax(1) - groups.amin(1)) / 15).clamp(min=1e-5).half()
        zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        levels = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).flatten(0, 1)
        parts = {"qweight": words(levels), "qzeros": words(zeros), "scales": scales}
        tensors |= {name.replace("weight", suffix): part.contiguous() for suffix, part in parts.items()}
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(
        json.dumps(config | {"quantization_config": AWQ | {"group_size": group_size}})
    )
    return target


async def race(original, packed):
    async with open_server(creche_command(original)) as slow, open_server(creche_command(packed)) as fast:
        rounds = [(await slow.turn(single), await fast.turn(single)) for _ in range(7)]
    print(f"SmolLM2-360M, one stream: 16-bit {spread([a for a, _ in rounds], 0)} tokens/s, ", end="")
    print(f"AWQ {spread([b for _, b in rounds], 0)}, ratio {spread([b / a for a, b in rounds], 2)}")


async def serve_8b(folder, tokenizer):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    async with open_server(
        creche_command(folder, "--load-format", "dummy", "--tokenizer", tokenizer)
    ) as server:
        timing = await server.client.complete(fresh(64), 32)
        resident = sum(process.memory_full_info().pss for process in server.family())
        status = await trio.Path(f"/proc/{server.process.children()[0].pid}/status").read_text()
        peak, now = (int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 2**20 for field in ("VmHWM", "VmRSS"))
    print(f"Llama 3.1 8B AWQ: ready in {server.start_s:.0f} s, {resident / 2**30:.2f} GiB resident in all")
    print(f"Its loader: {peak:.2f} GiB at the peak, {now:.2f} GiB once loaded")
    print(f"Prompt {64 / (timing.chunks[0] - timing.sent):.1f} tokens/s, output {timing.decode_rate:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(folder_of(MODELS[1]))
        trio.run(race, original, pack(original, Path(scratch, "packed")))
        trio.run(serve_8b, Path(scratch), original)
