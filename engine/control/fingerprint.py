"""The `system_fingerprint`: under the same one, a seeded request gets the same bits."""

from collections.abc import Callable, Iterable
from hashlib import sha256

import attrs

from creche.engine.options import Options
from creche.engine.tuning import Adapter, WeightsId
from creche.engine.version import VERSION

# The options that change an answer and that the model's `facts` do not already reflect.
OPTIONS = (
    *("dtype", "quantization", "load_format", "kernels", "deterministic", "tensor_parallel_size"),
    *("logprobs_mode", "default_chat_template_kwargs", "kv_cache_dtype", "kv_cache_dtype_skip_layers"),
)


@attrs.frozen
class Fingerprints:
    _facts: str  # of the model apart from its weights: its config, its tokenizer and its defaults
    _options: Options
    _arithmetic: Callable[[], Iterable[str]]  # gives each replica's kernels or GPU, which a restart may change

    def __call__(self, weights: WeightsId, adapter: Adapter | None) -> str:
        """The fingerprint starts with the weights' own digest, which tells a reader which weights answered."""
        chosen = [getattr(self._options, name) for name in OPTIONS]
        rest = VERSION, self._facts, chosen, sorted(set(self._arithmetic())), adapter and adapter.digest
        return f"creche-{weights.digest[:12]}-{sha256(repr((weights.digest, rest)).encode()).hexdigest()[:12]}"
