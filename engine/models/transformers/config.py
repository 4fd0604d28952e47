"""Describing a model that only transformers knows, and refusing one that could not share a batch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from creche.engine.errors import StartupError, first_line
from creche.engine.models.checkpoints.hub import token_of
from creche.engine.models.config import Foreign, ModelConfig, Rope
from creche.engine.models.context import LENGTH_FIELDS, context_length
from creche.engine.models.families import FAMILIES
from creche.engine.options import Options

LINEAR_TYPES = (torch.nn.Linear, Conv1D)


def refuse(model_type: object, reason: str) -> NoReturn:
    raise StartupError(
        f"model type {model_type!r} is not supported, since {reason}: use one of {', '.join(FAMILIES)}, "
        "or a decoder-only model that transformers runs through its attention interface"
    )


def read_settings(folder: Path, fields: Mapping[str, Any], options: Options) -> Any:
    """transformers' own config, from the fields of config.json."""
    model_type, known = fields.get("model_type"), transformers.CONFIG_MAPPING
    if model_type == "mistral" and "layer_types" in fields:  # as `AutoConfig` reads it
        model_type = "ministral"
    remote = "AutoConfig" in (fields.get("auto_map") or {})
    if not (isinstance(model_type, str) and model_type in known) and not (remote and options.trust_remote_code):
        if remote:
            raise StartupError(
                f"model type {model_type!r} needs the checkpoint's own code: "
                "read it, then give --trust-remote-code"
            )
        refuse(model_type, "transformers does not know it")
    try:
        if remote and options.trust_remote_code:
            own = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=True, token=token_of(options)
            )
            kind = type(own)
        else:
            kind = known[str(model_type)]
        settings = kind.from_dict({**fields, "model_type": model_type})
    except Exception as error:
        raise StartupError(
            f"{folder / 'config.json'} is not valid: {' '.join(str(error).split())[:300]}"
        ) from error
    settings.name_or_path = str(folder)
    return settings


def build(settings: Any, options: Options, **keywords: Any) -> Any:
    """The model, with weights made up."""
    source = (getattr(settings, "auto_map", None) or {}).get("AutoModelForCausalLM", "")
    if options.trust_remote_code and options.hf_token and "--" in source:
        # Its code is in another repository, and `from_config` has no way to take a token for that.
        kind: Any = get_class_from_dynamic_module(source, settings.name_or_path, token=token_of(options))
        return kind._from_config(settings, **keywords)
    models: Any = transformers.AutoModelForCausalLM
    return models.from_config(settings, trust_remote_code=options.trust_remote_code, **keywords)


def read_foreign_config(folder: Path, fields: Mapping[str, Any], options: Options) -> ModelConfig:
    settings = read_settings(folder, fields, options)
    model_type, text = settings.model_type, settings.get_text_config()
    ropes = _ropes(text)
    try:
        with torch.device("meta"):  # shapes, and no memory
            model = build(settings, options)
    except Exception as error:
        refuse(model_type, f"transformers cannot build it as a causal model ({first_line(error)[:200]})")
    kinds = getattr(text, "layer_types", None) or []
    if settings.is_encoder_decoder:
        refuse(model_type, "it has an encoder")
    if set(kinds) - {"full_attention", "sliding_attention"}:
        refuse(model_type, "it has layers other than plain attention, which would mix requests")
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        refuse(model_type, "its attention is not causal")
    if not model._supports_attention_backend:
        refuse(model_type, "its attention cannot be replaced")

    lengths = {name: getattr(text, name, None) for name in LENGTH_FIELDS} | {"model_type": text.model_type}
    window, head = getattr(text, "sliding_window", None) or 0, model.get_output_embeddings()
    linears = {id(m.weight): m.weight.numel() for m in model.modules() if type(m) in LINEAR_TYPES}
    others = {
        id(p): p.numel() for m in model.modules() if type(m) not in LINEAR_TYPES for p in m.parameters(False)
    }
    return ModelConfig(
        vocab_size=head.weight.shape[0],
        hidden_size=head.weight.shape[1],
        intermediate_size=0,
        num_layers=text.num_hidden_layers,
        num_heads=text.num_attention_heads,
        num_kv_heads=getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
        head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
        context_length=context_length(lengths, ropes),
        norm_eps=0.0,
        tied_embeddings=False,
        rope=Rope(),
        model_type=model_type,
        dtype=str(fields.get("dtype") or fields.get("torch_dtype") or "float32"),
        windows=tuple(window * (kind == "sliding_attention") for kind in kinds)
        or (window,) * text.num_hidden_layers,
        foreign=Foreign(
            str(folder), num_linear_weights=sum(linears.values()), num_other_weights=sum(others.values())
        ),
    )


def _ropes(settings: Any) -> list[dict[str, Any]]:
    """The rope parameters: none, one set, or one for each type of layer."""
    given = getattr(settings, "rope_parameters", None) or {}
    ropes = [rope for rope in given.values() if isinstance(rope, dict)] or ([given] if given else [])
    known = ("default", *transformers.ROPE_INIT_FUNCTIONS)
    for rope in ropes:
        if rope.get("rope_type", "default") not in known:
            raise StartupError(
                f"rope type {rope['rope_type']!r} is not supported: use one of {', '.join(known)}"
            )
    return ropes
