"""How far quantizing moves a model, here and in llama.cpp: python bench/divergence.py [MODEL]

Prints the mean KL divergence from transformers in fp32, in nats a token, with its standard error over the
passages. They are spread through the Python reference manual, which comes with the interpreter.
"""

import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import click
import torch
from kv_types import KV_TYPES, runner_of
from peers import LLAMA_PROGRAMS, LLAMA_SOURCE, folder_of, gguf, run
from race import MODELS, QUANTIZED
from transformers import AutoModelForCausalLM, AutoTokenizer

from creche.engine.device.protocol import Opening, Recipe
from creche.engine.worker.backlog import ReadyRow

LENGTH = 256


def creche_logits(model, **settings):
    runner = runner_of(model, 64, **settings)
    blocks = range(runner.store.padding_block)

    def logits(passage):
        opening = Opening(0, tuple(passage), Recipe(max_length=LENGTH + 1))
        runner.run([ReadyRow(opening=opening, start=0, token_ids=passage, block_table=blocks, samples=False)])
        return torch.cat([runner.logits([index]).clone() for index in range(LENGTH)])

    return logits


def llama_logits(program, path):
    def logits(passage):
        done = subprocess.run(
            [program, path], input=" ".join(map(str, passage)).encode(), capture_output=True, check=True
        )
        return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(len(passage), -1)

    return logits


@click.command(help=__doc__)
@click.argument("model", default=MODELS[0])
@click.option("--passages", "count", type=click.IntRange(2), default=12)
@click.option("--kv", is_flag=True, help="Measure each type of KV, instead of the weights' types.")
def main(model, count, kv):
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(model).backend_tokenizer.encode(text).ids
    passages = [ids[len(ids) * i // count :][:LENGTH] for i in range(count)]
    reference = AutoModelForCausalLM.from_pretrained(folder_of(model), dtype=torch.float32)
    with torch.no_grad():
        expected = [reference(torch.tensor([passage])).logits[0].log_softmax(-1) for passage in passages]

    def divergence(logits):
        pairs = zip(expected, passages, strict=True)
        each = torch.stack(
            [(p.exp() * (p - logits(passage).log_softmax(-1))).sum(-1).mean() for p, passage in pairs]
        )
        return f"{each.mean():.3g} ± {each.std() / count**0.5:.2g}"

    if kv:
        for name in KV_TYPES:
            click.echo(f"--kv-cache-dtype {name}: {divergence(creche_logits(model, kv_cache_dtype=name))}")
        return
    paths = {ours: gguf(model, theirs) for ours, theirs in QUANTIZED.items()}
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "logits")
        headers = [f"-I{LLAMA_SOURCE / 'include'}", f"-I{LLAMA_SOURCE / 'ggml/include'}"]
        libraries = [f"-L{LLAMA_PROGRAMS}", f"-Wl,-rpath,{LLAMA_PROGRAMS}", "-lllama"]
        run("c++", Path(__file__).with_name("llama_logits.cpp"), *headers, *libraries, "-o", program)
        for ours, theirs in QUANTIZED.items():
            click.echo(f"creche {ours}: {divergence(creche_logits(model, quantization=ours))}")
            click.echo(f"llama.cpp {theirs}: {divergence(llama_logits(program, paths[ours]))}")


if __name__ == "__main__":
    main()
