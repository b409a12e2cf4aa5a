"""`python -m pyg_knn` says what was built, and whether it serves this machine."""

import argparse
import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

import pyg_knn
from pyg_knn import backends


def report() -> Iterator[tuple[str, str]]:
    yield "pyg_knn", pyg_knn.__version__
    yield "Python", platform.python_version()
    yield "torch", torch.__version__
    yield "PyG", version("torch_geometric")
    yield "CPU", f"{backends.INSTRUCTION_SET}, {torch.get_num_threads()} threads"
    if kernels := backends.cuda_kernels():
        targets = ", ".join(f"sm_{number // 10}" for number in kernels.cuda_architectures())
        yield "CUDA build", f"{kernels.cuda_version()} for {targets}"
    else:
        yield "CUDA build", "none"
    for index in range(torch.cuda.device_count()):
        problem = backends.cuda_problem(index)
        verdict = f"not served: {problem}" if problem else "served"
        yield f"GPU {index}", f"{torch.cuda.get_device_name(index)}, {verdict}"
    if not torch.cuda.device_count():
        yield "GPU", "torch sees none"


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m pyg_knn", description=__doc__).parse_args()
    for name, value in report():
        print(f"{name:<11}{value}")
