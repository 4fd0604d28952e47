"""Checkpoints as a step of training would leave them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def retrained(source, folder, seed):
    """Save `source` in `folder`, which may exist, with noise in each of its floats."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=lambda *_: [folder.name])
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(seed)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = (tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=generator))).to(
                tensor.dtype
            )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
