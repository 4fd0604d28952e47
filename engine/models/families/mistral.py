"""Mistral, and Mixtral, which is its mixture of experts."""

from creche.engine.models.families.family import ExpertNames, Family, Wrapper

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

MISTRAL = Family(model_type="mistral", defaults={**_DEFAULTS, "sliding_window": 4096}, windows="every layer")

MISTRAL3 = Wrapper(model_type="mistral3", defaults={"model_type": "mistral"})

MIXTRAL = Family(
    model_type="mixtral",
    defaults={
        **_DEFAULTS,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    windows="every layer",
    experts=ExpertNames(block="block_sparse_moe", gate_up_down=("w1", "w3", "w2")),
)
