"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from creche.engine.models.config import Rope


def rotations(rope: Rope, head_dim: int, num_positions: int) -> Tensor:
    """[positions, the dims that turn]: cosines, then sines. In fp32 throughout, as the models were trained."""
    assert rope.rope_theta is not None
    original = rope.original_max_position_embeddings or num_positions
    dims = rope.num_dims(head_dim)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Slow frequencies are stretched, fast ones are kept, and those between are blended.
        turns = original * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    elif rope.rope_type == "yarn":
        kept = 1 - _yarn_ramp(rope, dims, original)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    elif rope.rope_type == "proportional":
        frequencies[int((rope.partial_rotary_factor or 1) * dims // 2) :] = 0
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "longrope":
        frequencies = frequencies / torch.tensor(rope.long_factor or rope.short_factor)
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(_magnitude(rope, original))


def _yarn_ramp(rope: Rope, head_dim: int, original: int) -> Tensor:
    """0 for pairs that turn `beta_fast` times or more in the original context, rising to 1 at `beta_slow`."""
    assert rope.rope_theta is not None
    start, stop = (
        head_dim / 2 * math.log(original / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
    )
    if rope.truncate:
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, head_dim - 1)
    return ((torch.arange(head_dim // 2) - start) / (stop - start or 0.001)).clamp(0, 1)


def _magnitude(rope: Rope, original: int) -> float:
    """YaRN and longrope sharpen attention as they stretch the context."""
    if rope.rope_type == "longrope":
        return rope.attention_factor or math.sqrt(1 + math.log(max(rope.factor, 1), max(original, 2)))
    if rope.rope_type != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope.factor, 1))
    above, below = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1.0, 0.0)
    return rope.attention_factor or (1 + growth * above) / (1 + growth * below)
