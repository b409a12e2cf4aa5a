"""Builds the kernels. They include nothing of torch, so one build serves every torch release.

PYG_KNN_CPU_ONLY=1     leaves CUDA out
TORCH_CUDA_ARCH_LIST   the GPU architectures, as for torch: "8.0 9.0+PTX"
CUDA_HOME              the toolkit, if nvcc is not on the PATH; without either, pip fetches one
PYG_KNN_CXXFLAGS       more flags for the C++ compiler, after these
MAX_JOBS               how many compilers run at once
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction stays off because results are defined down to which operations are fused.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
CXX_FLAGS += ["-fvisibility=hidden", "-Wno-psabi", "-Wno-unknown-pragmas"]
CXX_FLAGS += os.environ.get("PYG_KNN_CXXFLAGS", "").split()
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
NVCC_FLAGS += ["-Xfatbin=-compress-all"]

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mf16c"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"]
    AVX512 += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]  # GCC 12's own headers trip these
    INSTRUCTION_SETS.update(avx2=AVX2, avx512=AVX512)

WITH_CUDA = sys.platform == "linux" and os.environ.get("PYG_KNN_CPU_ONLY", "0") in ("", "0")
CUDA_TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart]>=13.2,<13.6"  # torch pins its own release
ALL_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0"


def system_nvcc() -> str | None:
    """The nvcc of CUDA_HOME, the PATH or the usual place, if it is CUDA 12 or later."""
    home = os.environ.get("CUDA_HOME")
    path = f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    nvcc = shutil.which("nvcc", path=path)
    release = nvcc and re.search(r"release (\d+)", output_of(nvcc, "--version"))
    return nvcc if release and int(release[1]) >= 12 else None


def find_nvcc() -> str:
    nvcc = system_nvcc() or shutil.which(
        "nvcc", path=":".join(f"{entry}/nvidia/cu13/bin" for entry in sys.path)
    )
    if nvcc is None:
        raise SystemExit(f"No nvcc: install '{CUDA_TOOLKIT}', or set PYG_KNN_CPU_ONLY=1")
    return nvcc


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def architecture_flags(nvcc: str) -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or else this machine's GPUs, or else every common one."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not wanted:
        known = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
        present = ""
        if shutil.which("nvidia-smi"):
            present = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        for choices in (sorted(set(present.split())), ALL_ARCHITECTURES.split()):
            wanted = wanted or [arch for arch in choices if arch.replace(".", "") in known]
        wanted[-1] += "+PTX"
    flags = []
    for arch in wanted:
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", arch)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has '{arch}'; write it like '8.0 9.0+PTX'")
        number = match[1] + match[2]
        # Hopper's fastest matrix instructions are in a target of its own, which no later GPU runs.
        own = "90a" if number == "90" else number
        flags.append(f"-gencode=arch=compute_{own},code=sm_{own}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


class BuildKernels(build_ext):
    """Compiles every source of every module side by side, the CUDA ones with nvcc."""

    def build_extensions(self) -> None:
        jobs = int(os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, 16))
        with ThreadPoolExecutor(jobs) as pool:
            objects = [
                [pool.submit(self.compile_source, module, source) for source in module.sources]
                for module in self.extensions
            ]
        for module, futures in zip(self.extensions, objects, strict=True):
            self.compiler.link_shared_object(
                [future.result() for future in futures],
                self.get_ext_fullpath(module.name),
                extra_postargs=cuda_link_flags() if module.name.endswith("_cuda") else [],
                target_lang="c++",
            )

    def compile_source(self, module: Extension, source: str) -> str:
        folder = Path(self.build_temp, module.name)
        if not source.endswith(".cu"):
            flags = module.extra_compile_args
            return self.compiler.compile([source], str(folder), extra_postargs=flags)[0]
        nvcc, target = find_nvcc(), folder / f"{Path(source).stem}.o"
        folder.mkdir(parents=True, exist_ok=True)
        flags = [*NVCC_FLAGS, *architecture_flags(nvcc), "-Icsrc"]
        subprocess.run([nvcc, *flags, "-c", source, "-o", target], check=True)
        return str(target)


def cuda_link_flags() -> list[str]:
    """The runtime is linked in and hidden, so that it cannot clash with torch's."""
    # nvcc may be a wrapper or a link, so it is asked where it lives.
    command = [find_nvcc(), "--dryrun", "-c", "csrc/cuda/knn.cu"]
    plan = subprocess.run(command, capture_output=True, text=True).stderr
    folders = [
        f"-L{top}/{lib}" for top in re.findall(r" TOP=(.*)", plan) for lib in ("lib64", "lib")
    ]
    return [*folders, "-lcudart_static", "-lrt", "-lpthread", "-ldl", "-Wl,--exclude-libs=ALL"]


def module(name: str, device: str, flags: list[str]) -> Extension:
    kernels = sorted(glob(f"csrc/{device}/*.cpp") + glob(f"csrc/{device}/*.cu"))
    return Extension(
        f"pyg_knn.{name}",
        sources=[*kernels, f"csrc/bindings/{device}.cpp"],
        extra_compile_args=[
            *CXX_FLAGS,
            *flags,
            "-Icsrc",
            f"-isystem{pybind11.get_include()}",
            f"-DPYG_KNN_MODULE={name}",
        ],
    )


modules = [module("_cuda", "cuda", [])] if WITH_CUDA else []
modules += [module(f"_cpu_{name}", "cpu", flags) for name, flags in INSTRUCTION_SETS.items()]

setup(
    ext_modules=modules,
    cmdclass={"build_ext": BuildKernels},
    setup_requires=[CUDA_TOOLKIT] if WITH_CUDA and system_nvcc() is None else [],
)
