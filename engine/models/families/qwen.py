"""Qwen2 and 2.5, and Qwen3 with and without experts."""

from creche.engine.models.families.family import ExpertNames, Family

_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}

QWEN2 = Family(
    model_type="qwen2",
    defaults=_DEFAULTS,
    switches=("use_sliding_window",),
    biases=("qkv",),
    windows="by layer",
)

QWEN3 = Family(
    model_type="qwen3",
    defaults={**_DEFAULTS, "head_dim": 128},
    switches=("attention_bias", "use_sliding_window"),
    qk_norm=True,
    windows="by layer",
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    defaults={
        **_DEFAULTS,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    switches=(
        "attention_bias",
        "use_sliding_window",
        "norm_topk_prob",
        "moe_intermediate_size",
        "decoder_sparse_step",
        "mlp_only_layers",
    ),
    qk_norm=True,
    windows="every layer",
    experts=ExpertNames(),
)
