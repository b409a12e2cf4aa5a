"""`python -m pyg_knn` says what was built, and whether it serves this machine.

`python -m pyg_knn run script.py [arguments]` runs a script with `pyg_knn.enable()` on.
"""

import argparse
import platform
import runpy
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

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


def run(script: str, *arguments: str) -> None:
    """As `python script` would: its folder comes first on the path, in place of this one."""
    pyg_knn.enable()
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pyg_knn", description=__doc__)
    runner = parser.add_subparsers(dest="command").add_parser("run", help="run a script")
    runner.add_argument("script")
    runner.add_argument("arguments", nargs="*", help="for the script")
    # What follows the script is its own, whatever that looks like.
    options = parser.parse_args(sys.argv[1:3])
    if options.command is None:
        for name, value in report():
            print(f"{name:<11}{value}")
    elif Path(options.script).is_file():
        run(*sys.argv[2:])
    else:
        runner.error(f"no such file: {options.script}")


if __name__ == "__main__":
    main()
