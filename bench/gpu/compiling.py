"""Compiles every kernel that large models launch, on all cores. It needs no GPU, and fills Triton's cache.

The launches come from running each model on the meta device. Triton's own code decides what each is compiled
for, so a server finds the same kernels in the cache.
"""

import json
import multiprocessing
import os
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import attrs
import torch
import triton
from llama_8b import SHAPE
from triton.backends.compiler import GPUTarget

import creche
from creche.engine.models.adapters.targets import adaptable
from creche.engine.models.checkpoints.weights import DummyWeights
from creche.engine.models.native.assembly import Assembly
from creche.engine.models.native.layers import Activations
from creche.engine.models.native.sharding import whole
from creche.engine.models.recognition import read_model_config
from creche.engine.worker.adapters import AdapterSpec, AdapterStore
from creche.engine.worker.gpu.cuda import Cuda, Interpreted
from creche.engine.worker.gpu.driver import GpuDriver
from creche.kernels.choice import Clamp
from creche.kernels.gpu.ops import TritonOps, score_width
from creche.kernels.gpu.tiles import Chip
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import Attention, Batch, DeltaRule, Experts, LayerNorm
from creche.kernels.recurrence import DeltaShape
from gpu.setting import apart

CHIPS = {80: Chip(108, 163 << 10), 86: Chip(80, 99 << 10), 90: Chip(132, 227 << 10)}  # A100, A10G, H100
EIGHT_B = SHAPE | {"num_hidden_layers": 1, "head_dim": 128}
QUARTER_OF_70B = {
    "vocab_size": 32064,
    "hidden_size": 8192,
    "intermediate_size": 7168,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
MODELS = [  # each with its dtype, whether it is deterministic, and whether it has adapters
    (EIGHT_B, torch.bfloat16, True, False),
    (EIGHT_B, torch.bfloat16, False, False),
    (EIGHT_B | QUARTER_OF_70B | AWQ, torch.float16, True, False),
    (EIGHT_B | {"model_type": "mixtral", "vocab_size": 32000}, torch.bfloat16, True, False),
]
ADAPTED = EIGHT_B, torch.bfloat16, True, True


@attrs.frozen(eq=False)
class Launch:
    kernel: triton.JITFunction
    args: tuple
    constants: dict

    @property
    def variant(self):
        """Equal for launches that Triton compiles once."""
        *_, bind = self.kernel.device_caches[triton.runtime.driver.active.get_current_device()]
        return self.kernel.__name__, repr(bind(*self.args, **self.constants)[1:])


@attrs.frozen
class Compiled:
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    prefetches: bool  # its main loop computes on one tile while the next is on its way from memory


def pretend(capability):
    """Make Triton compile for this chip, without asking a driver."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )


def recording_ops(dtype, chip, launches, **settings):
    def launch(kernel, grid, *args, **constants):
        launches.append(Launch(kernel, args, constants))

    return TritonOps(torch.device("meta"), dtype, 131072, chip, launch=launch, **settings)


def variants(fields, dtype, deterministic, has_adapters, chip):
    """The launches of the warm-up's steps, and those of steps of any size, each by its variant."""
    ops = recording_ops(dtype, chip, launches := [], deterministic=deterministic)
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = read_model_config(Path(folder))
        decoder = Assembly(config, DummyWeights(()), ops, dtype, None, lambda size: None).decoder(131072)
    if has_adapters:
        spec = AdapterSpec([adaptable(config, 0, whole(config))], str(dtype).removeprefix("torch."))
        decoder = AdapterStore(decoder, spec, creche.Options(enable_lora=True)).decoder
    caches = ops.empty((1, 2, 30000, config.num_kv_heads, 16, config.head_dim), dtype)
    driver = GpuDriver(Interpreted(), decoder, creche.Options())

    def launched(sizes):
        launches.clear()
        for size in sizes:
            ids, lines = ops.empty((size,), torch.int32), min(size, driver.max_lines)
            decoder.forward(Batch(ids, ids, ids, ids), caches, Activations.empty(config, ops, size))
            logits = ops.empty((lines, config.vocab_size), torch.float32)
            decoder.final_hidden(picked := Activations.empty(config, ops, lines))
            decoder.head(logits, picked)
            ops.draw_into(ids, ops.steered(logits, ids), ops.empty((lines, 5), torch.float32))
            ops.score_into(ops.empty((lines, score_width(size % 21)), torch.float32), logits, ids, ids)
        return {launch.variant: launch for launch in launches}

    return launched(driver.warm_sizes), launched({driver.padded(n) for n in [*range(1, 300), 1000, 1024, 2047]})


def encoder_variants(chip):
    """The launches that a large BERT has and a decoder lacks."""
    ops = recording_ops(torch.bfloat16, chip, launches := [])
    ids, hidden = ops.empty((2048,), torch.int32), ops.empty((2048, 1024), torch.float32)
    x, qkv, inner = (ops.empty((2048, width), torch.bfloat16) for width in (1024, 3072, 4096))
    batch = Batch(ids, ids, ids, ids)
    ops.add_lookup(hidden, hidden, ids)
    ops.layer_norm(x, hidden, LayerNorm(hidden[0], hidden[1], 1e-5))
    ops.attend_mutually(x, qkv, batch, 64)
    ops.activated_linear(inner, x, ops.pack(ops.empty((4096, 1024), x.dtype), inner[0]), "gelu")
    ops.pool(hidden, x, batch, takes_max=False)
    return {launch.variant: launch for launch in launches}


def eight_bit_variants(chip):
    """Attention with sinks, on a scaled cache of 8 bits. Chips before sm_89 widen those in their own way."""
    ops = recording_ops(torch.bfloat16, chip, launches := [])
    ids, scales = ops.empty((64,), torch.int32), ops.empty((2, 8), torch.float32)
    out, qkv = (ops.empty((64, heads * 128), torch.bfloat16) for heads in (32, 48))
    cache, batch = ops.empty((2, 30000, 8, 16, 128), torch.float8_e4m3fn), Batch(ids, ids, ids, ids)
    ops.rope_and_store(qkv, ops.empty((64, 128), torch.float32), cache, batch, scales)
    ops.attend(out, qkv, cache, batch, Attention(sinks=ops.empty((32,), torch.float32), kv_scales=scales))
    return {launch.variant: launch for launch in launches}


def recurrent_variants(chip, sizes):
    """The launches that Qwen3.5-35B-A3B has and Llama lacks, in steps of these sizes."""
    ops = recording_ops(torch.bfloat16, chip, launches := [])
    shape = DeltaShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, num_taps=4)
    cache, taps = (ops.empty((4, width), torch.float32) for width in (shape.num_floats, shape.qkv_size))
    rule = DeltaRule(shape=shape, taps=taps, rates=taps[0], biases=taps[1])
    for size in sizes:
        ids, gates = ops.empty((size,), torch.int32), ops.empty((size, 64), torch.float32)
        out, qkv = (ops.empty((size, width), torch.bfloat16) for width in (shape.value_size, shape.qkv_size))
        ops.delta_rule(out, qkv, gates, cache, Batch(ids, ids, ids, ids, block_size=512), rule)
        ops.gate(out, out[:, None], "silu")
    return {launch.variant: launch for launch in launches}


def minifloat_variants(chip):
    """The largest tiles, which have the fewest registers to spare, of an 8B in FP8 and of gpt-oss's experts."""
    ops = recording_ops(torch.bfloat16, chip, launches := [])

    def weight(outputs, inputs, bits, group_size):
        scales = ops.empty((outputs, inputs // group_size), torch.float32 if bits == 8 else torch.uint8)
        return Minifloats(ops.empty((outputs, inputs * bits // 8), torch.uint8), scales, bits, group_size)

    def lines(width, dtype=torch.float32):
        return ops.empty((2048, width), dtype)

    ops.add_linear(lines(4096), lines(14336, torch.bfloat16), ops.pack(weight(4096, 14336, 8, 128)))
    square = weight(2880, 2880, 4, 32)
    gate_up, down = ops.pack_gated(square, square, lines(5760)[0]), ops.pack(square, lines(2880)[0])
    experts = ops.pack_experts(Experts((gate_up,) * 32, (down,) * 32, 4, True, clamp=Clamp(7.0, 1.702)))
    ops.add_experts(lines(2880), lines(2880, torch.bfloat16), lines(32), experts)
    return {launch.variant: launch for launch in launches if launch.kernel.__name__ == "product"}


def compile_all(launches):
    """Yields a `Compiled` for each launch, in order. Call it before CUDA is used, since it forks."""
    global _launches  # which the forks inherit, since kernels cannot be pickled
    _launches = list(launches)
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        yield from pool.imap(_compile, range(len(_launches)))


def _compile(number):
    launch = _launches[number]
    kernel = launch.kernel.run(*launch.args, grid=None, warmup=True, **launch.constants)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    # A wait in a loop says how many groups of copies it leaves in flight.
    in_flight = re.findall(r"async_wait %.*{num = (\d+)", kernel.asm["ttgir"])
    return Compiled(
        name=kernel.name,
        shared_bytes=kernel.metadata.shared,
        registers=int(registers),
        spilled_bytes=int(stack),
        prefetches=bool(in_flight) and int(in_flight[-1]) > 0,
    )


def compile_models(capability, chip, models):
    """Returns the compiled kernels, and the variants that a step could need and warm-up would miss."""
    pretend(capability)
    warm = encoder_variants(chip) | eight_bit_variants(chip) | minifloat_variants(chip)
    warm |= recurrent_variants(chip, [2048])
    unwarmed = recurrent_variants(chip, range(1, 40)).keys() - warm.keys()
    for model in models:
        warmed, used = variants(*model, chip)
        warm, unwarmed = warm | warmed, unwarmed | used.keys() - warmed.keys()
    return list(compile_all(warm.values())), unwarmed


def this_chip():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor, Cuda().chip


def check(setting, verdicts):
    for capability, chip in [apart(this_chip)] if setting.device == "cuda" else CHIPS.items():
        # Adapters nearly double the products, so a rehearsal tries them only on the chip with the least room.
        models = [*MODELS, ADAPTED] if setting.device == "cuda" or capability == 86 else MODELS
        kernels, unwarmed = apart(compile_models, capability, chip, models)
        print(f"sm_{capability}, Triton {triton.__version__}: {len(kernels)} variants")
        for name in sorted({kernel.name for kernel in kernels}):
            own = [kernel for kernel in kernels if kernel.name == name]
            registers, shared = max(k.registers for k in own), max(k.shared_bytes for k in own)
            print(f"  {name:15} up to {registers:3} registers and {shared >> 10:3} KiB of shared memory")
        verdicts.correct(all(k.shared_bytes <= chip.shared_bytes for k in kernels), "all fit in shared memory")
        verdicts.correct(
            not unwarmed, f"{len(unwarmed)} variants that a step may need are missing from warm-up"
        )
        spills = [f"{k.name} {k.spilled_bytes} bytes" for k in kernels if k.spilled_bytes]
        verdicts.fast(not spills, f"spills: {', '.join(spills) or 'none'}")
        stalls = {k.name for k in kernels if k.name in ("attend", "product") and not k.prefetches}
        verdicts.fast(not stalls, f"main loops that do not prefetch: {', '.join(stalls) or 'none'}")
