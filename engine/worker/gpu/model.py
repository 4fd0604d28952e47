"""Loading a model onto a GPU, and sizing its pool by a trial of the largest step."""

import gc
from functools import partial

import attrs
import torch

from creche.engine.errors import StartupError
from creche.engine.machine.gpus import INTERPRETER
from creche.engine.machine.resources import available_memory_bytes
from creche.engine.machine.sizing import Sizing
from creche.engine.models.native.decoder import AnyDecoder
from creche.engine.worker.gpu.cuda import Cuda, Interpreted
from creche.engine.worker.gpu.driver import GpuDriver
from creche.engine.worker.messages import Assignment
from creche.engine.worker.model import LoadedModel, adapter_spec, complete_model, open_weights, read_decoder
from creche.engine.worker.ranks.group import Group
from creche.engine.worker.runner import Runner
from creche.kernels.choice import BackendError
from creche.kernels.gpu.ops import TritonOps


def load_onto_gpu(assignment: Assignment, group: Group | None = None) -> LoadedModel:
    assert assignment.gpu is not None
    weights, sizing = open_weights(assignment)
    options, gpu = assignment.options, assignment.gpu
    cuda = Interpreted() if gpu == INTERPRETER else Cuda(gpu.index)
    if isinstance(cuda, Cuda) and not assignment.num_blocks:  # fail now if the weights alone are too much
        used = sizing.weight_bytes + sizing.adapter_bytes
        sizing.num_gpu_blocks(gpu.total_bytes, used_bytes=used, free_bytes=gpu.free_bytes - used)

    max_length = options.max_model_len or assignment.config.context_length
    ops = TritonOps(
        device=cuda.device,
        operand_dtype=getattr(torch, sizing.dtype),
        max_length=max_length,
        chip=cuda.chip,
        deterministic=options.deterministic,
    )
    try:
        decoder = read_decoder(sizing, weights, ops, max_length, between_tensors=lambda: None)
    except BackendError as error:
        raise StartupError(str(error)) from error
    if isinstance(cuda, Cuda):
        num_blocks = assignment.num_blocks or _profile(cuda, sizing, decoder, group, gpu.free_bytes)
        cuda.release()
    else:
        num_blocks = assignment.num_blocks or sizing.num_blocks(available_memory_bytes())
    model = complete_model(assignment, sizing, decoder, num_blocks, f"triton on {gpu.name}")
    return attrs.evolve(model, make_driver=partial(GpuDriver, cuda)).in_group(group)


def _profile(cuda: Cuda, sizing: Sizing, decoder: AnyDecoder, group: Group | None, free_before: int) -> int:
    """The number of blocks that fit in the memory left after a full warm-up with a pool of one block."""
    cuda.release()
    trial = LoadedModel(
        decoder=decoder,
        options=sizing.options,
        cache_specs=sizing.cache_specs,
        cache_groups=sizing.cache_groups,
        num_blocks=1,
        adapter_spec=adapter_spec(sizing),
        make_driver=partial(GpuDriver, cuda),
    )
    runner = Runner(trial.in_group(group))
    runner.warm_up()
    free, total = cuda.memory()
    del runner
    gc.collect()
    return sizing.num_gpu_blocks(total, used_bytes=free_before - free, free_bytes=free)
