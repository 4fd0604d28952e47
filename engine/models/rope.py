"""Rotary position embeddings."""

import math

import torch
from torch import Tensor

from creche.engine.models.config import Rope


def rotations(rope: Rope, head_dim: int, num_positions: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. In fp32 throughout, as the models were trained."""
    assert rope.rope_theta is not None
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Slow frequencies are stretched, fast ones are kept, and those between are blended.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
