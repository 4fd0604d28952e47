"""Random adapters that PEFT saves, its own answers with them, and a product with adapters on any back end."""

import json

import attrs
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import creche
from creche.engine.models.adapters.reading import read_adapter
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.kernels.low_rank import LowRank

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def save_adapter(base, folder, *, seed=0, size=0.1, dtype=torch.float32, kind=AutoModelForCausalLM, **settings):
    """It needs only the base's config, so the base may be quantized. `size` is that of B's values."""
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.from_pretrained(base))
    model.name_or_path = str(base)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    tuned, generator = get_peft_model(model, config), torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.randn(weight.shape, generator=generator).mul(
            weight.shape[1] ** -0.5 if "lora_A" in name else size
        )
        for name, weight in tuned.state_dict().items()
        if "lora_" in name
    }
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    tuned.save_pretrained(folder, state_dict=tensors, save_embedding_layers=False)
    return folder


def merged(base, adapter, kind=AutoModelForCausalLM):
    model = kind.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    return PeftModel.from_pretrained(model, adapter).merge_and_unload().requires_grad_(False)


def merged_logprobs(base, adapter, token_ids):
    """[tokens, vocabulary]"""
    return merged(base, adapter)(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def read(base, folder, max_bytes=None, **options):
    config = find_checkpoint(str(base), creche.Options(load_format="dummy", **options)).config
    return read_adapter(str(folder), config, creche.Options(), max_bytes)


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_adapter(folder, change):
    """`change` makes new tensors of the old, by name."""
    path = folder / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


@attrs.frozen
class ProductCase:
    """Three adapters on one matrix. The second leaves its first part alone, and the third all of it."""

    kind: str
    widths: tuple
    weight: torch.Tensor
    adapters: list  # of each: A and B.T for each part

    @classmethod
    def draw(cls, kind, num_inputs, dtype):
        def values(rows, columns):
            return (torch.randn(rows, columns) / columns**0.5).to(dtype)

        torch.manual_seed(0)
        widths = {"linear": (140, 12, 37), "add_linear": (401,), "gated_linear": (45, 45)}[kind]
        adapters = [
            [(values(r, num_inputs), values(r, width)) for r, width in zip(ranks, widths, strict=False)]
            for ranks in ((18, 1, 7), (0, 5, 16), (0, 0, 0))
        ]
        return cls(kind, widths, values(sum(widths), num_inputs), adapters)

    def run(self, ops, x, choices, places=(0, 1, 2), max_rank=18):
        """`choices` has each line's adapter or -1, or is None for a plain matrix. `places` has their slots."""
        gated = self.kind == "gated_linear"
        matrix = ops.pack_gated(*self.weight.chunk(2)) if gated else ops.pack(self.weight)
        if choices is not None:
            slots = ops.place(torch.tensor([(*places, -1)[choice] for choice in choices])).int()
            matrix = attrs.evolve(matrix, low_rank=self._low_rank(ops, slots, places, max_rank))
        out = ops.place(torch.ones(len(x) + 1, matrix.num_outputs))
        out = out if self.kind == "add_linear" else out.to(ops.operand_dtype)
        getattr(ops, self.kind)(out[:-1], ops.place(x).to(ops.operand_dtype), matrix)
        assert (out[-1] == 1).all(), "wrote past the end"
        return out[:-1].float().cpu()

    def expected(self, x, choices):
        """From merged weights."""
        deltas = [torch.cat([1.5 * b.float().T @ a.float() for a, b in parts]) for parts in self.adapters]
        sums = torch.stack([x @ (self.weight.float() + delta).T for delta in (*deltas, 0)])
        sums = sums[list(choices), range(len(x))]
        if self.kind == "gated_linear":
            gate, up = sums.chunk(2, dim=1)
            return torch.nn.functional.silu(gate) * up
        return sums + (self.kind == "add_linear")

    def _low_rank(self, ops, slots, places, max_rank):
        def poisoned(shape, dtype):
            return ops.empty(shape, dtype).fill_(torch.nan)

        sizes = {"num_inputs": self.weight.shape[1], "num_slots": max(places) + 1, "max_rank": max_rank}
        low_rank = LowRank.empty(poisoned, self.weight.dtype, widths=self.widths, slots=slots, **sizes)
        for slot, parts in zip(places, self.adapters, strict=True):
            for part, (a, b) in enumerate(parts):
                if len(a):
                    low_rank.extend(slot, part, 0, a, b, 1.5)
        return low_rank

    def check(self, ops, num_lines, tolerance):
        """It is right, and a line's bits depend on nothing but its own adapter."""
        x = torch.randn(num_lines, self.weight.shape[1]).to(ops.operand_dtype).float()
        choices = [0, 1, -1, 2, *(torch.randint(4, (num_lines - 4,)) - 1).tolist()]
        together = self.run(ops, x, choices)
        torch.testing.assert_close(together, self.expected(x, choices), atol=tolerance, rtol=tolerance)
        for lines in slice(0, 1), slice(1, 8), slice(num_lines - 3, None):
            assert torch.equal(self.run(ops, x[lines], choices[lines], (4, 0, 2), max_rank=33), together[lines])
        assert torch.equal(self.run(ops, x[:4], None)[2:], together[2:4])
