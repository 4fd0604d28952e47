"""Loading a model through transformers, and proving that it gives the same answers on our cache."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from creche.engine.errors import StartupError, first_line
from creche.engine.models.caches.specs import cache_specs
from creche.engine.models.checkpoints.hub import token_of
from creche.engine.models.checkpoints.tensors import MISMATCH, check_needless, missing
from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layers import Activations
from creche.engine.models.native.layout import HEAD_BITS
from creche.engine.models.overrides import read_config_fields
from creche.engine.models.transformers.config import LINEAR_TYPES, build, read_settings, refuse
from creche.engine.models.transformers.decoder import ATTENTION, ForeignDecoder, PackedLinear
from creche.engine.options import Options
from creche.kernels.ops import Batch, Ops
from creche.kernels.quantized import quantize

TRIAL_LENGTH = 6


def load_foreign(
    config: ModelConfig,
    options: Options,
    ops: Ops,
    dtype: torch.dtype,
    max_length: int,
    on_read: Callable[[int], object],
) -> ForeignDecoder:
    module = _read_module(config, options, dtype)
    head = module.get_output_embeddings()
    for name in [name for name, child in module.named_modules() if type(child) in LINEAR_TYPES]:
        linear = module.get_submodule(name)
        weight = linear.weight.data if isinstance(linear, torch.nn.Linear) else linear.weight.data.T
        on_read(weight.numel())
        bits = options.bits and (HEAD_BITS if linear is head else options.bits)
        bias = None if linear.bias is None else linear.bias.data
        module.set_submodule(
            name, PackedLinear(ops, ops.pack(quantize(weight, bits) if bits else weight, bias))
        )
    _widen(module)
    decoder = ForeignDecoder(config, ops, max_length, module.eval())
    # Where products round their inputs, a difference in the last bit can grow to a few percent.
    rounds = options.bits or (
        ops.name.endswith("bf16") and dtype == torch.bfloat16 and options.dtype != "float32"
    )
    try:
        _try_out(decoder, options.block_size, tolerance=0.25 if rounds else 0.002)
    except Exception as error:
        refuse(config.model_type, f"it failed a trial on a paged cache ({first_line(error)[:200]})")
    return decoder


def _read_module(config: ModelConfig, options: Options, dtype: torch.dtype) -> Any:
    assert config.foreign
    folder = Path(config.foreign.folder)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a process that forks must have no threads
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    settings = read_settings(folder, read_config_fields(folder, options.hf_overrides), options)
    common = {"dtype": dtype, "attn_implementation": "eager"}
    if options.load_format == "dummy":
        torch.manual_seed(0)
        return build(settings, options, **common)
    settings.transformers_weights = config.foreign.weights_entry
    models: Any = transformers.AutoModelForCausalLM
    try:
        module, report = models.from_pretrained(
            folder,
            config=settings,
            trust_remote_code=options.trust_remote_code,
            token=token_of(options),
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **common,
        )
    except Exception as error:
        raise StartupError(f"transformers could not load {folder} ({first_line(error)}): {MISMATCH}") from error
    if report["missing_keys"]:
        raise missing(min(report["missing_keys"]))
    truncated = (options.hf_overrides or {}).keys() & {"num_hidden_layers", "n_layer"}
    check_needless(report["unexpected_keys"], cut_from=config.num_layers if truncated else None)
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise StartupError(f"tensor {name} has shape {tuple(found)}, not {tuple(wanted)}: {MISMATCH}")
    return module


@torch.no_grad()
def _widen(module: Any) -> None:
    """Convert to fp32 the tensors that torch, and not our ops, will compute with."""
    for parameter in module.parameters():  # copied even if they are fp32, so that the file can be let go
        parameter.data = parameter.data.to(torch.float32, copy=True)
    rounded = [m for m in module.modules() if any(b.itemsize == 2 for b in m.buffers(False)) and not m._modules]
    module.float()
    # Constants such as Gemma's embedding scale were rounded to 16 bits, so compute them again. The parameters
    # are swapped for meta tensors, so that initializing leaves the real ones alone.
    for leaf in rounded:
        if leaf._buffers.keys() <= leaf._non_persistent_buffers_set:
            shell = copy.copy(leaf)
            shell._parameters = {name: p.to("meta") for name, p in leaf.named_parameters()}
            module._init_weights(shell)


@torch.no_grad()
def _try_out(decoder: ForeignDecoder, block_size: int, tolerance: float) -> None:
    """Run two rows together for two steps. Each must get the logits that the model's own attention gives it.

    That catches whatever else mixes tokens, counts positions for itself or hides a bias in the mask.
    """
    config, length = decoder.config, min(TRIAL_LENGTH, decoder.max_length, block_size)
    ids = torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    expected = torch.cat([decoder.module(input_ids=row[None], use_cache=False).logits for row in ids])
    decoder.module.set_attn_implementation(ATTENTION)

    caches = [torch.zeros(spec.shape(2, block_size)) for spec in cache_specs(config, "float32")]
    rows, pieces = torch.arange(2), []
    for positions in torch.arange(length).chunk(2):
        columns = ids[:, positions].flatten(), positions.repeat(2), rows.repeat_interleave(len(positions)), rows
        x = Activations(*(torch.empty(2 * len(positions), n) for n in config.activation_widths))
        logits = torch.empty(2 * len(positions), config.vocab_size)
        token_ids, all_positions, table_starts, tables = (column.int() for column in columns)
        decoder.forward(Batch(token_ids, all_positions, table_starts, tables), caches, x)
        decoder.final_hidden(x)
        decoder.head(logits, x)
        pieces.append(logits.view(2, len(positions), -1))
    error = (torch.cat(pieces, dim=1) - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm()
    if not error < tolerance:
        raise ValueError(f"its logits moved by {error:.1%} in company")
