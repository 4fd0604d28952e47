"""SmolLM3: Llama, with no rope in every fourth layer."""

from pathlib import Path

import attrs

from creche.engine.models.config import Depth, Size, convert
from creche.engine.models.families.family import Family, Fields


@attrs.frozen
class _Own:
    num_hidden_layers: Depth
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer with rope and 0 for one without
    no_rope_layer_interval: Size = 4


def _restate(fields: Fields, path: Path) -> Fields:
    own = convert(fields, _Own, path)
    turns = own.no_rope_layers or [(i + 1) % own.no_rope_layer_interval for i in range(own.num_hidden_layers)]
    kinds = ["full_attention" if has_rope else "sliding_attention" for has_rope in turns]
    return {"no_rope_layers": turns, "layer_types": fields.get("layer_types") or kinds}


SMOLLM3 = Family(
    model_type="smollm3",
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    switches=("attention_bias", "mlp_bias", "use_sliding_window", "no_rope_layers"),
    windows="by layer",
    restate=_restate,
)
