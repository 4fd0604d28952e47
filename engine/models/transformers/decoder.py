"""Running transformers' own model code on our paged cache, with its linear layers on our ops.

The model sees one long sequence: the step's tokens, end to end, with explicit positions. transformers makes no
mask for an attention function of ours, so causality, windows and caps are all applied by the ops.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor, nn

from creche.engine.models.config import ModelConfig
from creche.engine.models.native.layers import Activations
from creche.kernels.ops import Attention, Batch, Matrix, Ops

ATTENTION = "creche"


class PackedLinear(nn.Module):
    def __init__(self, ops: Ops, matrix: Matrix) -> None:
        super().__init__()
        self.ops, self.matrix = ops, matrix
        self.weight = torch.empty(0)  # models ask it for their type and device

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty(*x.shape[:-1], self.matrix.num_outputs)
        if out.numel():
            rows = x.reshape(-1, x.shape[-1]).float().contiguous()
            self.ops.linear(out.view(len(rows), -1), rows, self.matrix)
        return out


@attrs.define
class _Step:
    """A step's state, passed to `_attend` as a keyword of the forward pass. Each layer calls `attend` once."""

    model: "ForeignDecoder"
    batch: Batch
    caches: Sequence[Tensor]
    x: Activations
    layer: int = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Attention) -> Tensor:
        """The inputs are [1, heads, tokens, head_dim], and the result is [1, tokens, heads, head_dim]."""
        ops, x, cache = self.model.ops, self.x, self.caches[self.layer]
        heads = x.qkv.view(len(x.qkv), -1, cache.shape[-1])
        heads.copy_(torch.cat([query, key, value], dim=1)[0].transpose(0, 1))
        scales = self.model.kv_scales.get(self.layer)
        ops.rope_and_store(x.qkv, None, cache, self.batch, scales)  # the model has applied its own rope
        ops.attend(x.attended, x.qkv, cache, self.batch, attrs.evolve(rule, kv_scales=scales))
        self.layer += 1
        return x.attended.view(1, len(heads), -1, cache.shape[-1])


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    creche_step: _Step,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if keywords.get("s_aux") is not None:
        raise ValueError("its attention has sinks")
    window = keywords.get("sliding_window", creche_step.model.config.windows[creche_step.layer])
    rule = Attention(window=window or 0, scale=keywords.get("scaling"), soft_cap=keywords.get("softcap") or 0.0)
    return creche_step.attend(query, key, value, rule), None


transformers.AttentionInterface.register(ATTENTION, _attend)


class _Recital(nn.Module):
    """Stands in for a model's body and repeats given hidden states, so that its head can run by itself."""

    def __init__(self, outputs: Any) -> None:
        super().__init__()
        self.outputs = outputs

    @property
    def decoder(self) -> "_Recital":  # some models call their body through this attribute
        return self

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self.outputs


@attrs.define(eq=False)
class ForeignDecoder:
    config: ModelConfig
    ops: Ops
    max_length: int
    module: Any  # transformers' causal model
    kv_scales: Mapping[int, Tensor] = attrs.Factory(dict)  # by layer
    _outputs_type: Any = None  # the class that its body returns

    @torch.no_grad()
    def forward(self, batch: Batch, caches: Sequence[Tensor], x: Activations) -> None:
        step = _Step(self, batch, caches, x)
        ids, positions = batch.token_ids[None].long(), batch.positions[None].long()
        outputs = self.module.base_model(
            input_ids=ids, position_ids=positions, use_cache=False, creche_step=step
        )
        x.hidden.copy_(outputs.last_hidden_state[0])
        self._outputs_type = type(outputs)

    def final_hidden(self, x: Activations) -> None:
        x.normed.copy_(x.hidden)  # the model's body has already applied its final norm

    @torch.no_grad()
    def head(self, out: Tensor, x: Activations) -> None:
        """Runs the model's own code around a stand-in body, since that code may scale or cap the logits."""
        head = copy.copy(self.module)
        body = _Recital(self._outputs_type(last_hidden_state=x.normed[None]))
        head._modules = head._modules | {head.base_model_prefix: body}
        out.copy_(head(input_ids=torch.zeros(1, len(out), dtype=torch.long)).logits[0])

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls
