"""What the examples share: their options, and reading files with one line for any fault."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

CLOUD_SUFFIXES = (".las", ".laz", ".npy", ".npz")


def parser(
    description: str | None, picture: str, file_help: str, has_key: bool = True
) -> argparse.ArgumentParser:
    def png(text: str) -> Path:
        path = Path(text)
        if path.suffix.lower() != ".png" or not path.parent.is_dir():
            raise argparse.ArgumentTypeError("must name a .png file in a folder that exists")
        return path

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", nargs="?", type=Path, help=file_help)
    if has_key:
        parser.add_argument("--key", help="the array of points in an .npz; default: 'pos'")
    parser.add_argument("--picture", type=png, default=picture, help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@contextmanager
def reading(options: argparse.Namespace) -> Iterator[None]:
    """Ends the program with the cause, if the input is at fault or the picture would replace it."""
    file, picture = options.file, options.picture
    try:
        if file and file.stat().st_size == 0:
            raise ValueError("it is empty")
        if file and picture.exists() and picture.samefile(file):
            raise ValueError("--picture would overwrite it")
        yield
    except Exception as error:  # a damaged file can raise almost anything
        if not file:
            raise
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        raise SystemExit(f"Cannot use {file}: {cause}") from None


def read_las(path: Path) -> Any:
    import laspy

    with laspy.open(path) as reader:
        promised = reader.header.point_count
        try:
            las = reader.read()
        except Exception as error:
            raise ValueError(f"its points are cut short or damaged ({error})") from None
    if len(las) < promised:
        raise ValueError(f"it is cut short, after {len(las):,} of {promised:,} points")
    return las


def read_cloud(path: Path, key: str | None) -> dict[str, Any]:
    """The file's arrays, with `pos` as a tensor of rows and `ptr` as a list that divides them."""
    if path.suffix.lower() not in CLOUD_SUFFIXES:
        raise ValueError(f"its name ends in none of {', '.join(CLOUD_SUFFIXES)}")
    if path.suffix.lower() in (".las", ".laz"):
        las = read_las(path)
        arrays, key = {"pos": las.xyz, "y": np.array(las.classification), "las": las}, "pos"
    else:
        try:
            stored = np.load(path)
            arrays = {key or "pos": stored} if isinstance(stored, np.ndarray) else dict(stored)
        except (ValueError, EOFError, BadZipFile) as error:
            reason = str(error).split(". ")[0]
            raise ValueError(f"it is not a whole NumPy file of plain arrays ({reason})") from None
    key = key or (next(iter(arrays)) if len(arrays) == 1 else "pos")
    if key not in arrays:
        raise ValueError(f"it has no array '{key}': choose one of {list(arrays)} with --key")

    rows = arrays.pop(key)
    is_numeric = rows.dtype.kind in "fiu"
    if rows.ndim not in (2, 3) or rows.shape[-1] < 2 or rows.shape[-2] < 4 or not is_numeric:
        raise ValueError(f"expected four or more rows of x, y, z, not {rows.dtype} {rows.shape}")
    if rows.shape[-1] > 3:
        print(f"Using the first 3 of {rows.shape[-1]} columns")
    size = rows[..., 0].size
    ptr = np.asarray(arrays.get("ptr", range(0, size + 1, rows.shape[-2])), dtype=np.int64)
    if ptr.ndim != 1 or len(ptr) < 2 or ptr[0] != 0 or ptr[-1] != size or np.diff(ptr).min() < 0:
        raise ValueError(f"'ptr' must rise from 0 to the number of points, {size:,}")
    wide_enough = np.promote_types(rows.dtype, np.float32)
    pos = torch.from_numpy(np.ascontiguousarray(rows[..., :3], wide_enough)).flatten(0, -2)
    if pos.isfinite().all(1).sum() < 4:
        raise ValueError("it has fewer than four finite points")
    return arrays | {"pos": pos, "ptr": ptr.tolist()}


def read_labels(arrays: dict[str, Any], count: int, of: str) -> tuple[Tensor, list[Any]]:
    """The array `y` as classes from 0 up, and what each class was called."""
    if "y" not in arrays or arrays["y"].size != count:
        found = f"shape {arrays['y'].shape}" if "y" in arrays else "none"
        raise ValueError(f"expected an array 'y' that labels its {count:,} {of}, but found {found}")
    names, classes = np.unique(arrays["y"].reshape(-1), return_inverse=True)
    if not 2 <= len(names) <= 1000:
        raise ValueError(f"'y' must hold 2 to 1,000 classes, not {len(names):,}")
    if not arrays["pos"].isfinite().all():
        raise ValueError("some of its points are NaN or infinite")
    return torch.from_numpy(classes), names.tolist()


def read_structures(path: Path) -> list[Any]:
    import ase.io
    from ase.io.formats import UnknownFileTypeError

    try:
        structures = ase.io.read(path, ":", do_not_split_by_at_sign=True)
    except UnknownFileTypeError as error:
        raise ValueError(f"ASE does not know its format ({error})") from None
    if not structures or not all(map(len, structures)):
        raise ValueError("it has no structure, or one without atoms")
    return list(structures)
