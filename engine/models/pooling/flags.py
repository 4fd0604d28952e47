"""Whether a model pools, and for which task: by its checkpoint, unless vLLM's flags say otherwise."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import msgspec

from creche.engine.errors import StartupError, first_line
from creche.engine.models.config import Size
from creche.engine.models.pooling.encoders import is_encoder
from creche.engine.models.pooling.sentence_files import read_model_settings, read_modules
from creche.engine.options import Options
from creche.engine.pooler import Method, Task

POOLING_TYPES: dict[str, Method] = {"CLS": "cls", "MEAN": "mean", "MAX": "max", "LAST": "last"}
# Other names in `--pooler-config`. The last three are those of older releases of vLLM.
SYNONYMS = {"seq_pooling_type": "pooling_type"} | dict.fromkeys(
    ("normalize", "softmax", "activation"), "use_activation"
)
IDLE = ("enable_flash_late_interaction",)
OTHER_ENCODERS = (
    "albert",
    "deberta",
    "deberta-v2",
    "distilbert",
    "electra",
    "modernbert",
    "mpnet",
    "nomic_bert",
)
PER_TOKEN = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice", "RewardModel")


@attrs.frozen
class PoolerFlag:
    """`--pooler-config`. None leaves a matter to the checkpoint."""

    task: Task | None = None
    pooling_type: Literal["CLS", "MEAN", "MAX", "LAST"] | None = None
    use_activation: bool | None = None
    dimensions: Size | None = None

    @property
    def method(self) -> Method | None:
        return POOLING_TYPES.get(self.pooling_type or "")


def read_pooler_flag(options: Options) -> PoolerFlag:
    honoured = attrs.fields_dict(PoolerFlag)
    given = {SYNONYMS.get(k, k): v for k, v in (options.pooler_config or {}).items() if v is not None}
    if refused := [k for k, v in given.items() if not (k in honoured or k in IDLE or v is False)]:
        raise StartupError(f"--pooler-config cannot set {', '.join(refused)}: it takes {', '.join(honoured)}")
    try:
        return msgspec.convert(given, PoolerFlag)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"--pooler-config is not valid: {first_line(error)}. Its task is embed or classify, "
            f"and its pooling_type is one of {', '.join(POOLING_TYPES)}"
        ) from error


def choose_task(folder: Path, fields: Mapping[str, Any], options: Options) -> Task | None:
    """None is to generate. `fields` are those of config.json."""
    asked = _asked_task(options)
    architecture = str(fields.get("architectures") or "")
    if options.runner == "generate":
        if is_encoder(fields):
            raise StartupError("--runner generate was given, but this model is an encoder: leave the flag out")
        return None
    if asked:
        return asked
    if "ForSequenceClassification" in architecture:
        return "classify"
    if any(module.kind == "Pooling" for module in read_modules(folder)):
        return "classify" if read_model_settings(folder).model_type == "CrossEncoder" else "embed"
    saved_to_generate = "ForCausalLM" in architecture or "LMHeadModel" in architecture
    encodes = not saved_to_generate and (is_encoder(fields) or _is_other_encoder(fields))
    if not (encodes or options.runner == "pooling"):
        return None
    if kind := next((kind for kind in PER_TOKEN if kind in architecture), None):
        raise StartupError(
            f"the checkpoint is a model {kind}, a task that creche does not have: "
            "give --convert embed to serve its embeddings"
        )
    return "embed"


def _is_other_encoder(fields: Mapping[str, Any]) -> bool:
    """It cannot run. But to be told so as an encoder is clearer than to fail as a decoder in transformers."""
    is_masked = "ForMaskedLM" in str(fields.get("architectures"))
    return (is_masked or fields.get("model_type") in OTHER_ENCODERS) and not fields.get("is_decoder")


def _asked_task(options: Options) -> Task | None:
    converted: dict[str, Task] = {"embed": "embed", "classify": "classify"}
    first, second = converted.get(options.convert), read_pooler_flag(options).task
    if first and second and first != second:
        raise StartupError(f"--convert is {first}, but the task in --pooler-config is {second}: leave one out")
    if (task := first or second) and options.runner == "generate":
        raise StartupError(f"--runner generate cannot be combined with the task {task}: leave one out")
    return task
