"""Tiny random pooling checkpoints, and their vectors from a model in this process."""

import json

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from creche.engine.device.protocol import Opening, Readout, Recipe
from creche.engine.worker.backlog import ReadyRow
from creche.kernels.ops import Batch, LayerNorm
from support.checkpoints import blocks_for, save_tokenizer

ROW_OPS = ("attend_mutually", "layer_norm", "add_lookup", "mean", "max")


def save_tiny_pooler(folder, model_type="bert", auto_class=AutoModel, **overrides):
    """Returns transformers' model."""
    sizes = {"vocab_size": 263, "hidden_size": 60, "intermediate_size": 100, "num_hidden_layers": 2}
    settings = sizes | {"num_attention_heads": 3, "max_position_embeddings": 320, "initializer_range": 0.2}
    if model_type in ("llama", "qwen3"):
        settings |= {"num_key_value_heads": 1, "head_dim": 20, "pad_token_id": 262, "eos_token_id": 256}
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings | overrides)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.5)
        elif "norm" in name.lower():
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_modules(folder, *kinds, pooling=None):
    """sentence-transformers' files, for a transformer and `kinds`. `pooling` is the first one's config."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    write_json(folder / "modules.json", [{"path": p, "type": t} for p, t in zip(paths, types, strict=True)])
    if pooling is not None:
        write_json(folder / "1_Pooling/config.json", pooling)


def vectors(runner, prompts, second_segment=None, chunk=None, adapter_slot=None):
    """[prompts, width], from one step; or, with `chunk`, from a step for each chunk of that many tokens."""
    readout, length = Readout(chunk is None, second_segment), max(map(len, prompts))
    per_row, chunk, found = len(blocks_for(runner._model, length)), chunk or length, {}
    openings = [
        Opening(i, tuple(p), Recipe(max_length=len(p) + 1, readout=readout), adapter_slot=adapter_slot)
        for i, p in enumerate(prompts)
    ]
    for at in range(0, length, chunk):
        rows = [
            ReadyRow(
                opening=opening,
                start=at,
                token_ids=opening.token_ids[at : at + chunk],
                block_table=range(i * per_row, (i + 1) * per_row),
                samples=at + chunk >= len(opening.token_ids),
            )
            for i, opening in enumerate(openings)
            if at < len(opening.token_ids)
        ]
        found |= {result.residency_id: result.vector for result in runner.run(rows)}
    return torch.tensor(np.stack([np.frombuffer(found[i], np.float32) for i in range(len(prompts))]))


def run_row_op(ops, op, rows, head_dim, device="cpu"):
    """One of `ROW_OPS` on a batch of `rows`, each [tokens, width]. Returns its output for each."""
    lengths, x = [len(row) for row in rows], torch.cat(rows).to(device)
    positions = torch.cat([torch.arange(n, dtype=torch.int32) for n in lengths]).to(device)
    batch, operand = Batch(positions, positions, positions, positions), x.to(ops.operand_dtype, copy=True)
    table = ops.place(torch.randn(512, x.shape[1], generator=torch.Generator().manual_seed(0)))
    if op == "attend_mutually":
        ops.attend_mutually(out := operand.new_empty(len(x), x.shape[1] // 3), operand, batch, head_dim)
    elif op == "layer_norm":
        ops.layer_norm(operand, x, LayerNorm(table[0], table[1], 1e-5))
        out = torch.cat([operand, x], dim=1)
    elif op == "add_lookup":
        ops.add_lookup(out := x, table, positions)
    else:
        ops.pool(out := torch.zeros_like(x), operand, batch, takes_max=op == "max")
    return list(out.float().cpu().split(lengths))
