"""A server whose model writes what a script says, as far as its grammar lets it, with a real chat template."""

import tempfile
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
import trio
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from creche.engine.device.protocol import Logprob
from creche.engine.grammars.compiler import Matchers, Vocabulary, check
from creche.engine.startup import assemble, parse_options
from creche.engine.text.tokenizer import BYTE_BY_CHAR, HubTokenizer
from creche.fuzz import SimulatedHardware
from creche.fuzz.simulator import device
from creche.fuzz.simulator.engine import simulated_parts
from support.servers import serving

EOS = 256
SPECIAL = (
    *("<eos>", "<other>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>"),
)
ADDED = "<think>", "</think>", "<tool_call>", "</tool_call>"  # single tokens that are not special, as in Qwen's
VOCAB_SIZE = 256 + len(SPECIAL) + len(ADDED)
# A template that shows everything, and asks for calls as Hermes does.
CAPABLE = """\
{%- if tools %}Tools: {{ tools | tojson }} Call them as <tool_call>{"name": N, "arguments": A}</tool_call>
{% endif %}{% for m in messages %}[{{ m.role }}]{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}
{{- m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{{- "\\n" }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"""


@cache
def _folder():
    tokenizer = Tokenizer(models.BPE(BYTE_BY_CHAR, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    folder = tempfile.TemporaryDirectory()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder.name)
    return folder


def tokenizer_with(template):
    return HubTokenizer(Path(_folder().name), template)


@cache
def matchers():
    return Matchers(Vocabulary.read(Path(_folder().name), VOCAB_SIZE, (EOS,)).load())


@asynccontextmanager
async def scripted_server(script, template=CAPABLE, *, http=None, **options):
    """`script` is the answer, or a function from the prompt to it. `server.script` and `.prompts` are live.

    Where a grammar forbids the script's token, the model takes the quickest way to an end.
    """
    tokenizer, parsed = tokenizer_with(template), parse_options(options)
    fallback = np.zeros(VOCAB_SIZE, np.float32)
    for rank, token in enumerate(
        [*b' 0t[{,]}"', *tokenizer.encode("</tool_call>", add_special_tokens=False), EOS]
    ):
        fallback[token] = 1 + rank

    class Store:
        def __init__(self, *sizes):
            self.answers = {}

        def forward(self, row, tuning):
            return []

        def sample(self, row, entries):
            if not row.samples:
                return row.succeed(None, ())
            if row.residency_id not in self.answers:
                server.prompts.append(prompt := tokenizer.decode(row.opening.token_ids))
                text = server.script(prompt) if callable(server.script) else server.script
                self.answers[row.residency_id] = tokenizer.encode(text, add_special_tokens=False)[::-1]
            logits, left = fallback.copy(), self.answers[row.residency_id]
            logits[left[-1] if left else EOS] = 100
            if row.steerer:
                row.steerer.steer(logits)
            if left and logits.argmax() != left.pop():
                left.clear()
            return row.succeed(Logprob(int(logits.argmax()), 0.0, ()), ())

    async def load_tokenizer():
        await trio.lowlevel.checkpoint()
        return tokenizer

    async def check_grammar(source, salt):
        await trio.lowlevel.checkpoint()
        return check(source, matchers().tokens)

    parts = simulated_parts(SimulatedHardware(step_ticks=0, tokens_per_tick=1e9), lambda own: own, parsed)
    parts = attrs.evolve(
        parts, vocab_size=VOCAB_SIZE, load_tokenizer=load_tokenizer, check_grammar=check_grammar
    )
    with mock.patch.multiple(device, PagedStore=Store, byte_matchers=matchers):
        async with serving(assemble(parts, parsed), http) as server:
            server.script, server.prompts = script, []
            yield server
