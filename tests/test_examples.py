"""Each example at a small size, on its own data and on a user's."""

import os
import re
from importlib import import_module
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk
from processes import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def figures(pattern, output):
    return [float(text) for text in re.search(pattern.replace("#", r"([\d.]+)"), output).groups()]


def assert_the_loss_falls(output):
    first, last = figures("Loss # -> #", output)
    assert last < 0.6 * first


def test_demo(example):
    assert "200,000 points, k = 16: 3,200,000 edges" in example("demo")


def test_classification(example, device):
    output = example("classification", "--clouds=1000", "--epochs=4", f"--device={device}")
    assert_the_loss_falls(output)
    assert figures("accuracy #%", output) > [70]


def test_classification_of_a_users_shapes_under_torchrun(tmp_path, device):
    shapes = np.random.default_rng(0).normal(size=(300, 40, 3))
    shapes[::2] /= np.linalg.norm(shapes[::2], axis=2, keepdims=True)
    np.savez(tmp_path / "My Shapes.npz", pos=shapes + 1e8, y=["shell", "blob"] * 150)
    script = Path(__file__).parents[1] / "examples" / "classification.py"
    options = [f"--picture={tmp_path}/a.png", f"--device={device}"]
    result = torchrun(2, str(script), f"{tmp_path}/My Shapes.npz", *options)
    assert "with 2 process" in result.stdout, result.stderr
    assert_the_loss_falls(result.stdout)
    assert figures("accuracy #%", result.stdout) > [90] and os.path.getsize(tmp_path / "a.png")


@pytest.mark.parametrize("file", [[], ["scan.npz"]], ids=["villages", "a_users_scan"])
def test_segmentation(example, device, file):
    pos, labels = import_module("scenes").village(30_000)
    np.savez("scan.npz", pos=pos, y=np.array([2, 6, 5], np.uint8)[labels])
    output = example("segmentation", *file, "--steps=50", f"--device={device}")
    assert_the_loss_falls(output)
    learnt, baseline = figures("IoU #%.*\n.*IoU #%", output)
    assert learnt > 65 and baseline < 50


@pytest.mark.parametrize("file", [[], ["My Run@1.XYZ"]], ids=["alloys", "a_users_file"])
def test_force_field(example, device, file):
    if file:
        structures = import_module("force_field").alloys(60)
        ase.io.write(file[0], structures, "extxyz")
    output = example("force_field", *file, "--crystals=60", "--epochs=30", f"--device={device}")
    assert_the_loss_falls(output)
    error, baseline = figures("force error # .* gives #", output)
    assert error < 0.3 * baseline


def test_lidar_finds_the_ground_the_roofs_and_the_birds(example, device):
    pos, classes = import_module("scenes").village(20_000)
    pos[:5, 2] += 50
    pos[5] = torch.nan
    np.save("scan.npy", pos)
    example("lidar", "scan.npy", f"--device={device}")
    saved = np.load("scan_segments.npz")
    labels, classes = saved["segment"][6:], classes[6:].numpy()
    assert np.array_equal(saved["pos"], pos, equal_nan=True) and (saved["segment"][:6] == -2).all()
    assert (labels[classes == 0] == 0).mean() > 0.95 and (labels[classes == 1] > 0).mean() > 0.85
    assert (labels[classes == 2] == -1).mean() > 0.9 and (labels == -2).mean() < 0.002
    assert np.median(saved["normal"][saved["segment"] == 0, 2]) > 0.98


def test_lidar_without_a_file(example):
    assert "20,000 points: 20 outliers" in example("lidar", "--points=20000")


def test_gallery(example, device):
    output = example("gallery", f"--device={device}")
    assert "kNN, k = 3: 270 edges" in output and "Periodic radius 1.49: 96 edges" in output
    ase.io.write("Salt 1.CIF", bulk("NaCl", "rocksalt", a=5.6, cubic=True), "cif")
    assert "Periodic radius 3: 48 edges" in example("gallery", "Salt 1.CIF", "-r", "3")
    np.save("many.npy", np.random.default_rng(0).random((1000, 3)))
    assert "kNN, k = 3: 900 edges" in example("gallery", "many.npy")
