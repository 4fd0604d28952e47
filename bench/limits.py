"""The most tokens a second that this machine allows on each preset, from limits.cpp's two measurements.

A step takes at least as long as reading its weights and KV once, and as its arithmetic in fp32. Attention is
counted in both. A shared prefix is computed and read once.
"""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import attrs

from creche.engine.machine.resources import available_cores
from creche.engine.models.config import ModelConfig


@attrs.frozen
class Limits:
    config: ModelConfig
    bytes_per_s: float
    flops: float

    def tokens_per_s(self, preset):
        match preset:
            case "single":
                return 1 / self._decode_s(1, 64 + 48)
            case "long":
                return 1 / self._decode_s(1, 4096 + 24)
            case "prefill":
                return 1024 / self._prefill_s(1, 0, 1024)
            case "batch32":
                return 32 * 64 / (self._prefill_s(32, 0, 64) + 63 * self._decode_s(32, 64 + 32))
            case "shared16":
                prompts_s = self._prefill_s(1, 0, 768) + self._prefill_s(16, 768, 784)
                return 16 * 32 / (prompts_s + 31 * self._decode_s(16, 784 + 16, shared=768))

    def _prefill_s(self, num_rows, start, stop):
        per_token = self.config.num_layer_weights + self._attention * (start + stop) / 2
        return 2 * num_rows * ((stop - start) * per_token + head_weights(self.config)) / self.flops

    def _decode_s(self, num_rows, context, shared=0):
        config = self.config
        weights = config.num_layer_weights + head_weights(config)
        kv = (
            2
            * config.num_layers
            * config.num_kv_heads
            * config.head_dim
            * (shared + num_rows * (context - shared))
        )
        return max(
            2 * (weights + kv) / self.bytes_per_s,
            2 * num_rows * (weights + self._attention * context) / self.flops,
        )

    @property
    def _attention(self):
        """Multiply-adds for each position that a token attends to."""
        return 2 * self.config.num_layers * self.config.num_heads * self.config.head_dim


def attends_plainly(config):
    """Whether every layer attends to the whole context with a cache of its own, as `Limits` assumes."""
    return not (any(config.windows) or config.layer_shapes)


def head_weights(config):
    return config.vocab_size * config.hidden_size


@contextmanager
def open_probe(config, num_bytes=None):
    """A function that measures the limits now. It reads as much as the model does, so caches count alike."""
    num_bytes = num_bytes or 2 * (config.num_layer_weights + head_weights(config))
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".cpp")
        subprocess.run(
            ["c++", "-O2", "-march=native", "-ffp-contract=fast", "-pthread", source, "-o", program], check=True
        )
        arguments = [str(available_cores()), str(num_bytes)]
        yield lambda: Limits(config, *map(float, subprocess.check_output([program, *arguments]).split()))
