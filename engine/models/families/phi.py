"""Phi-3, Phi-3.5 and Phi-4."""

from pathlib import Path

from creche.engine.models.families.family import Family, Fields


def _restate(fields: Fields, path: Path) -> Fields:
    """The first checkpoints with longrope had other names for it."""
    renamed = {
        spelling: rope | {"rope_type": "longrope"}
        for spelling in ("rope_scaling", "rope_parameters")
        if isinstance(rope := fields.get(spelling), dict)
        and rope.get("rope_type", rope.get("type")) in ("su", "yarn")
    }
    return {**renamed, "layer_types": None}


PHI3 = Family(
    model_type="phi3",
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    windows="every layer",
    fused=True,
    ropes=("partial", "longrope"),
    restate=_restate,
)
