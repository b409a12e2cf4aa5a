"""Loads the compiled kernels, and finds the ones that serve a device."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch


class Backend:
    """The CPU's kernels. `kernels` has the functions of csrc/bindings/backend.h."""

    def __init__(self, kernels: ModuleType) -> None:
        self.kernels = kernels
        self.allocator: tuple[Callable[..., Any], ...] = ()  # of scratch that the bindings hold

    def stream(self) -> int:
        return 0

    def mailbox(self) -> int:
        return 0


class CudaBackend(Backend):
    """One GPU's kernels."""

    def __init__(self, kernels: ModuleType, index: int) -> None:
        super().__init__(kernels)
        self.index = index
        self.local = threading.local()
        # What `torch.cuda.caching_allocator_alloc` wraps. It takes a third of a tensor's time.
        self.allocator = (
            torch._C._cuda_cudaCachingAllocator_raw_alloc,
            torch._C._cuda_cudaCachingAllocator_raw_delete,
        )

    def stream(self) -> int:
        # The public way builds a Stream object, which costs more than a launch.
        return torch._C._cuda_getCurrentRawStream(self.index)

    def mailbox(self) -> int:
        """This thread's pinned memory for read-backs."""
        if not hasattr(self.local, "mailbox"):
            size = self.kernels.MAILBOX_BYTES
            self.local.mailbox = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self.local.mailbox.data_ptr()


def instruction_sets() -> list[str]:
    """Those that this processor runs, from the slowest to the fastest."""
    return import_module("pyg_knn._cpu_baseline").instruction_sets()


def load_cpu(instruction_set: str) -> Backend:
    if instruction_set not in instruction_sets():
        raise ValueError(
            f"PYG_KNN_ISA must be one of {instruction_sets()} here (got '{instruction_set}')"
        )
    kernels = import_module(f"pyg_knn._cpu_{instruction_set}")
    libtorch = ctypes.CDLL(torch._C.__file__)
    functions = (libtorch.torch_parallel_for, libtorch.torch_get_num_threads)
    kernels.use_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    # A forked child inherits OpenMP's record of its threads, but not the threads.
    os.register_at_fork(after_in_child=lambda: kernels.use_threads(0, 0))
    kernels.heed_signals(threading.main_thread().ident)
    os.register_at_fork(after_in_child=lambda: kernels.heed_signals(threading.get_ident()))
    return Backend(kernels)


if find_spec("pyg_knn._cpu_baseline") is None:
    raise ImportError(
        f"{os.path.dirname(__file__)} is pyg_knn's source, with no kernels built for this Python: "
        "start Python in another folder, or run `pip install -e .` here"
    )
INSTRUCTION_SET = os.environ.get("PYG_KNN_ISA") or instruction_sets()[-1]
cpu = load_cpu(INSTRUCTION_SET)


def cuda_kernels() -> ModuleType | None:
    return import_module("pyg_knn._cuda") if find_spec("pyg_knn._cuda") else None


def cuda_problem(index: int) -> str | None:
    """Why the kernels do not serve this GPU, with the cure; None if they do."""
    kernels = cuda_kernels()
    if torch.version.hip:
        return "pyg_knn has no ROCm kernels; keep the points on the CPU to save the copies"
    if kernels is None:
        return "this build has no CUDA kernels; reinstall pyg_knn without PYG_KNN_CPU_ONLY"
    with torch.cuda.device(index):
        problem = kernels.device_problem()
    if not problem:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"{problem}; reinstall pyg_knn with TORCH_CUDA_ARCH_LIST={major}.{minor}, and with "
        f"CUDA_HOME at a toolkit that the driver supports (this is CUDA {kernels.cuda_version()})"
    )


@cache
def cuda(index: int) -> CudaBackend | None:
    """The kernels for a GPU. Where there are none, it warns once."""
    kernels, problem = cuda_kernels(), cuda_problem(index)
    if kernels is not None and problem is None:
        return CudaBackend(kernels, index)
    warnings.warn(f"pyg_knn works on the CPU for tensors on cuda:{index}: {problem}", stacklevel=2)
    return None
