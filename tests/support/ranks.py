"""A split model in this process, with threads for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import attrs

from creche.kernels.ops import Matrix
from support.checkpoints import load


@attrs.frozen
class ThreadGroup:
    """Only the thread that holds the baton computes, since the kernels take one caller at a time."""

    rank: int
    terms: list
    barrier: threading.Barrier
    baton: threading.Lock

    def sum(self, tensor):
        tensor.copy_(sum(self._exchange(tensor)))

    def gather(self, tensor):
        return self._exchange(tensor)

    def _exchange(self, tensor):
        self.terms[self.rank] = tensor.clone()
        with self._waiting():
            self.barrier.wait()
            terms = list(self.terms)
            self.barrier.wait()
        return terms

    @contextmanager
    def _waiting(self):
        self.baton.release()
        try:
            yield
        finally:
            self.baton.acquire()


def run_split(folder, size, compute, **options):
    shared = [None] * size, threading.Barrier(size, timeout=60), threading.Lock()

    def run(rank):
        group = ThreadGroup(rank, *shared)
        with group.baton:
            model = load(folder, rank, tensor_parallel_size=size, num_gpu_blocks_override=16, **options)
            return compute(model.in_group(group))

    with ThreadPoolExecutor(size) as pool:
        first, *_ = pool.map(run, range(size))
    return first


def matrices_in(value):
    if isinstance(value, Matrix):
        return {value}
    parts = attrs.astuple(value, recurse=False) if attrs.has(type(value)) else value
    return set().union(*map(matrices_in, parts)) if isinstance(parts, tuple) else set()
