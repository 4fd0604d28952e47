"""Embedding texts of mixed length, beside sentence-transformers and ONNX Runtime: python bench/pooling.py

It needs `pip install sentence-transformers onnxruntime onnx`. Everything is in fp32, and the time to tokenize
counts. Each peer sorts the texts by length, and races with the two settings that were fastest in a trial.
"""

import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
import torch
import trio
from compare import spread
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

import creche
from creche.engine.machine.resources import available_cores

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (4, 8, 16, 32)
TRIAL_TEXTS = 192
SETTLE_S = 0.3  # for the threads of whoever ran last to stop spinning


def mixed_texts(count):
    """From queries of a few words to passages that nearly fill the model's 256 tokens."""
    words = re.findall(r"\b[a-z]+\b", (Path(__file__).parents[1] / "docs/architecture.md").read_text())
    rng = random.Random(0)
    lengths = [min(round(rng.lognormvariate(3.5, 0.9)) + 2, 190) for _ in range(count)]
    return [" ".join(rng.choices(words, k=length)) for length in lengths]


def onnx_sessions():
    """The model as it was exported, and with ONNX Runtime's own fusions for BERT."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cores()
    exported = hf_hub_download(EXPORT, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        optimize_model(exported, "bert").save_model_to_file(fused := f"{folder}/model.onnx")
        paths = {"as exported": exported, "fused": fused}
        return {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}


def onnx_embed(session, tokenizer, texts, batch_size):
    encoded = tokenizer(texts)
    order = np.argsort([len(ids) for ids in encoded["input_ids"]])
    parts = []
    for first in range(0, len(texts), batch_size):
        own = order[first : first + batch_size]
        batch = tokenizer.pad({k: [v[i] for i in own] for k, v in encoded.items()}, return_tensors="np")
        states = session.run(None, dict(batch))[0]
        parts.append((batch["attention_mask"][:, None].astype(np.float32) @ states)[:, 0])
    sums = np.concatenate(parts)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def timed(embed, texts):
    began = time.perf_counter()
    return embed(texts), time.perf_counter() - began


def finalists(candidates, texts):
    """Two, since one short trial on a noisy machine may miss the best."""
    seconds = {settings: timed(embed, texts[:TRIAL_TEXTS])[1] for settings, embed in candidates.items()}
    return {settings: candidates[settings] for settings in sorted(seconds, key=seconds.get)[:2]}


def open_peers(texts):
    torch.set_num_threads(available_cores())
    model = SentenceTransformer(MODEL, device="cpu")
    lengths = [len(ids) for ids in model.tokenizer(texts)["input_ids"]]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average")
    candidates = {
        "sentence-transformers": {f"batches of {n}": partial(model.encode, batch_size=n) for n in BATCH_SIZES},
        "ONNX Runtime": {
            f"{graph}, batches of {n}": partial(onnx_embed, session, model.tokenizer, batch_size=n)
            for graph, session in onnx_sessions().items()
            for n in BATCH_SIZES
        },
    }
    return {
        f"{name}, {settings}": embed
        for name, own in candidates.items()
        for settings, embed in finalists(own, texts).items()
    }


async def race(peers, texts, rounds):
    async with creche.open_engine(MODEL, device="cpu", use_tqdm_on_load=False) as engine:
        racers = {"creche": partial(trio.from_thread.run, engine.embed), **peers}
        rates, vectors = {name: [] for name in racers}, {}
        for _ in range(rounds):
            for name, embed in racers.items():
                await trio.sleep(SETTLE_S)
                vectors[name], seconds = await trio.to_thread.run_sync(timed, embed, texts)
                rates[name].append(len(texts) / seconds)
    print("| | texts a second | creche's speed over it | largest difference from creche |\n|---|---|---|---|")
    for name in racers:
        ratios = spread(list(np.divide(rates["creche"], rates[name])), 2)
        difference = np.abs(vectors[name] - vectors["creche"]).max()
        cells = f"{ratios} | {difference:.0e}" if name in peers else "|"
        print(f"| {name} | {spread(rates[name], 0)} | {cells} |")


@click.command(help=__doc__)
@click.option("--texts", "count", default=384)
@click.option("--rounds", default=5)
def main(count, rounds):
    texts = mixed_texts(count)
    trio.run(race, open_peers(texts), texts, rounds)


if __name__ == "__main__":
    main()
