import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

POINTS = np.random.default_rng(0).random((50, 3))


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[1] / "examples" / "demo.py"
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *arguments])
        runpy.run_path(str(script), run_name="__main__")
        assert Path("knn_graph.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def test_default_cloud(demo):
    assert "200,000 points, k = 16: 3,200,000 edges" in demo()


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, POINTS.astype(">f4")),
        lambda file: np.save(file, np.asfortranarray(POINTS[:, :2])),
        lambda file: np.save(file, (np.tile(POINTS, 2) * 1000).astype(np.uint16)),
        lambda file: np.savez(file, POINTS),
        lambda file: np.savez_compressed(file, label=np.zeros(50), pos=POINTS + 6e5),
    ],
)
def test_files_as_people_save_them(demo, save):
    with open("My Scan.NPY", "wb") as file:
        save(file)
    assert "50 points, k = 3: 150 edges" in demo("My Scan.NPY", "-k", "3")


def test_a_ptr_keeps_clouds_apart(demo):
    np.savez("tiles.npz", xyz=POINTS, ptr=[0, 2, 50])
    assert "146 edges" in demo("tiles.npz", "-k", "3", "--key", "xyz")


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda file: None, "No data"),
        (lambda file: file.write(b"PK\x03\x04 cut short"), "zip"),
        (lambda file: np.save(file, POINTS.T), r"\(3, 50\)"),
        (lambda file: np.save(file, POINTS[None]), r"\(1, 50, 3\)"),
        (lambda file: np.save(file, POINTS * np.nan), "finite"),
        (lambda file: np.savez(file, a=POINTS, b=POINTS), "--key"),
    ],
)
def test_a_bad_file_gets_its_cause(demo, save, cause):
    with open("scan.npy", "wb") as file:
        save(file)
    with pytest.raises(SystemExit, match=f"Cannot use scan.npy: .*{cause}"):
        demo("scan.npy")
