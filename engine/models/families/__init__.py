"""The families that the native decoder runs, by the `model_type` in their config.json."""

from creche.engine.models.families import bert, llama, mistral, qwen

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
}
ENCODERS = {"bert": bert.BERT, "roberta": bert.ROBERTA, "xlm-roberta": bert.ROBERTA, "camembert": bert.ROBERTA}
SWITCHES = {switch for family in FAMILIES.values() for switch in family.switches}
