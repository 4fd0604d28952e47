"""Checkpoints in FP8 and MXFP4, each beside its weights in fp32, and random matrices in those formats."""

import shutil

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from creche.kernels.choice import Clamp
from creche.kernels.minifloats import Minifloats
from creche.kernels.ops import Experts
from support.checkpoints import edit_config, edit_tensors, save_tiny

# openai/gpt-oss-20b's config.json, at sizes where each switch shows within 100 tokens.
GPT_OSS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 24,
    "swiglu_limit": 2.0,
}
AS_PUBLISHED = {
    "rope_parameters": None,
    "swiglu_alpha": None,
    "experts_per_token": 2,
    "initial_context_length": 64,
    "rope_theta": 150000,
    "rope_scaling": {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "rope_type": "yarn",
        "truncate": False,
    },
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def random_minifloats(bits, outputs, inputs, group_size):
    """Any code but NaN, so with zeros and subnormal numbers."""
    codes, groups = torch.randint(256, (outputs, inputs * bits // 8)).byte(), -(-inputs // group_size)
    if bits == 4:
        return Minifloats(codes, torch.randint(119, 123, (outputs, groups)).byte(), bits, group_size)
    codes[codes & 0x7F == 0x7F] -= 1
    return Minifloats(codes, torch.rand(outputs, groups) / 100 / inputs**0.5, bits, group_size)


def clamped_mixture(ops, x, scores):
    """What experts like gpt-oss's, the same each time, add to ones."""
    torch.manual_seed(0)
    width, inner, numbers = x.shape[1], 36, range(scores.shape[1])
    gate_ups = tuple(
        ops.pack_gated(*(random_minifloats(4, inner, width, 32) for _ in "gu"), torch.randn(2 * inner))
        for _ in numbers
    )
    downs = tuple(ops.pack(random_minifloats(4, width, inner, 32), torch.randn(width)) for _ in numbers)
    experts = ops.pack_experts(Experts(gate_ups, downs, 2, True, clamp=Clamp(limit=1.5, alpha=1.702)))
    out = ops.place(torch.ones_like(x))
    ops.add_experts(out, ops.place(x).to(ops.operand_dtype), ops.place(scores), experts)
    return out.cpu()


def save_gpt_oss(folder, **settings):
    save_tiny(folder, "gpt_oss", **GPT_OSS | settings)
    tensors = load_file(folder / "model.safetensors")
    edit_tensors(folder, **{name: 2 * torch.randn_like(t) for name, t in tensors.items() if "sinks" in name})
    edit_config(folder, **AS_PUBLISHED)
    return folder


def pack_mxfp4(plain, folder):
    """Draws experts in MXFP4 for `folder`, and gives `plain` what transformers makes of them."""
    shutil.copytree(plain, folder)
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 124, shape).byte()
            edit_tensors(folder, **{name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
            edit_tensors(plain, **{name: convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)})
    edit_config(folder, quantization_config=MXFP4)
    return folder


def rounded(weight, block):
    """The codes, the scale of each block, and the weights that they stand for."""
    height, width = (size or length for size, length in zip(block, weight.shape, strict=True))
    tiles = [band.split(width, dim=1) for band in weight.split(height)]
    scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
    spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def pack_fp8(plain, folder, block, config, scale="weight_scale", shape=None, leave=()):
    """Rounds the layers' matrices, but for routers and those named in `leave`, for `folder` and for `plain`."""
    shutil.copytree(plain, folder)
    packed, widened = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if ".layers." in name and weight.ndim == 2 and not module.endswith((".gate", *leave)):
            codes, scales, widened[name] = rounded(weight, block)
            packed[name], packed[f"{module}.{scale}"] = codes, scales if shape is None else scales.view(shape)
            if config.get("activation_scheme") == "static":
                packed[f"{module}.input_scale"] = torch.tensor(0.5)
    edit_tensors(plain, **widened)
    edit_tensors(folder, **packed)
    edit_config(folder, quantization_config=config)
    return folder


def compressed(targets=("Linear",), ignore=("lm_head",), **weights):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None, "block_structure": None}
    inputs = numbers | {"dynamic": True, "strategy": "token"}
    group = {"targets": targets, "weights": numbers | weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
