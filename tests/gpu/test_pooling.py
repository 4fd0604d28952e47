"""Pooling models on the Triton back end."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import creche
from creche.engine.machine.gpus import INTERPRETER, find_gpu
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.worker.gpu.model import load_onto_gpu
from creche.engine.worker.messages import Assignment
from creche.engine.worker.runner import Runner
from creche.kernels.gpu.ops import TritonOps
from creche.kernels.reference import ACTIVATIONS, ReferenceOps
from support import ON_GPU
from support.checkpoints import load
from support.pooling import ROW_OPS, run_row_op, save_tiny_pooler, vectors

pytestmark = pytest.mark.triton

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2} | ({torch.bfloat16: 8e-2} if ON_GPU else {})
PROMPTS = [[5], [7, 1, 9, 4, 30, 8]]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("op", ROW_OPS)
def test_a_row_matches_the_reference_and_has_the_same_bits_alone(op, dtype):
    torch.manual_seed(0)
    lengths = {"attend_mutually": [3, 70, 1], "mean": [3, 520, 1]}.get(op, [3, 5, 1])
    ops, rows = TritonOps(DEVICE, dtype, 600), [torch.randn(length, 120) for length in lengths]
    rows[0][1] = torch.nan  # which must spoil its own row, and no other
    together, expected = run_row_op(ops, op, rows, 20, DEVICE), run_row_op(ReferenceOps(), op, rows, 20)
    torch.testing.assert_close(
        together, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype], equal_nan=True
    )
    assert torch.equal(run_row_op(ops, op, [rows[1]], 20, DEVICE)[0], together[1])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_product_ends_in_its_activation(activation):
    ops, weight = TritonOps(DEVICE, torch.float32, 1), torch.linspace(-9, 9, 50)[:, None]
    out = ops.empty((1, 50), torch.float32)
    ops.activated_linear(out, ops.place(torch.ones(1, 1)), ops.pack(weight), activation)
    torch.testing.assert_close(out.cpu(), ACTIVATIONS[activation](weight.T))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("bert", {}),
        ("roberta", {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}}),
        ("qwen3", {"convert": "embed"}),
    ],
)
def test_a_padded_step_gives_the_cpus_vectors_and_the_same_bits_alone(tmp_path, family, settings):
    save_tiny_pooler(tmp_path, family, AutoModelForSequenceClassification, num_hidden_layers=1 + ON_GPU)
    options = creche.Options(kernels="triton", max_num_batched_tokens=8, **settings)
    checkpoint, gpu = find_checkpoint(str(tmp_path), options), find_gpu() if ON_GPU else INTERPRETER
    files = tuple(map(str, checkpoint.files))
    runner = Runner(load_onto_gpu(Assignment(checkpoint.config, files, options, 16, gpu=gpu)))
    if ON_GPU or family == "bert":
        runner.warm_up()
    together = vectors(runner, PROMPTS, second_segment=3)
    expected = vectors(Runner(load(tmp_path, **settings)), PROMPTS, second_segment=3)
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=0)
    assert torch.equal(vectors(runner, PROMPTS[:1]), together[:1])
