"""The examples' readers, on files as people save them and on broken ones."""

from pathlib import Path

import ase.io
import laspy
import numpy as np
import pytest
from ase.build import bulk

POINTS = np.random.default_rng(0).random((50, 3))
CLOUD_READERS = ["demo", "classification", "segmentation", "lidar", "gallery"]


def save_las(name, points=POINTS):
    las = laspy.create(point_format=3)
    las.header.offsets, las.header.scales = [5e5, 5e6, 0], [0.001] * 3
    las.xyz, las.intensity = points * 10 + [5e5, 5e6, 0], np.arange(len(points))
    las.write(name)


def save_array(name, save):
    with open(name, "wb") as file:
        save(file)


def cut(name, count):
    Path(name).write_bytes(Path(name).read_bytes()[:-count])


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, POINTS.astype(">f4")),
        lambda file: np.save(file, POINTS[None]),
        lambda file: np.save(file, np.asfortranarray(POINTS[:, :2])),
        lambda file: np.save(file, (np.tile(POINTS, 2) * 1000).astype(np.uint16)),
        lambda file: np.savez(file, POINTS),
        lambda file: np.savez_compressed(file, label=np.zeros(50), pos=POINTS + 6e5),
    ],
)
def test_arrays_as_people_save_them(example, save):
    save_array("My Scan.NPY", save)
    assert "50 points, k = 3: 150 edges" in example("demo", "My Scan.NPY", "-k", "3")


def test_a_ptr_keeps_clouds_apart(example):
    np.savez("tiles.npz", xyz=POINTS, ptr=[0, 2, 50])
    assert "146 edges" in example("demo", "tiles.npz", "-k", "3", "--key", "xyz")


@pytest.mark.parametrize("name", ["My Scan.LAS", "My Scan.LAZ"])
def test_a_survey_comes_back_whole_and_is_never_overwritten(example, name):
    save_las(name)
    before, output = Path(name).read_bytes(), f"My Scan_segments{name[-4:].lower()}"
    example("lidar", name)
    first = Path(output).read_bytes()
    assert "_segments_2" in example("lidar", name)
    example("lidar", output, "--output", "again.las")
    for taken in (name, output):
        with pytest.raises(SystemExit, match="--output must be a new"):
            example("lidar", name, "--output", taken)
    assert Path(name).read_bytes() == before and Path(output).read_bytes() == first

    given = laspy.read(name)
    for labelled in map(laspy.read, (output, "again.las")):
        assert (labelled.xyz == given.xyz).all() and (labelled.intensity == given.intensity).all()
        assert np.allclose(sum(labelled[f"normal_{axis}"] ** 2 for axis in "xyz"), 1)


def test_the_picture_does_not_replace_the_input(example):
    np.save("scan.npy", POINTS)
    Path("link.png").symlink_to("scan.npy")
    with pytest.raises(SystemExit, match="would overwrite"):
        example("demo", "scan.npy", "--picture", "link.png")
    assert (np.load("scan.npy") == POINTS).all()


def assert_refused(example, script, name, cause):
    with pytest.raises(SystemExit, match=f"^Cannot use {name}: .*{cause}") as caught:
        example(script, name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("script", CLOUD_READERS)
@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.npy", lambda name: None, "No such file"),
        ("a.npy", lambda name: Path(name).mkdir(), "directory"),
        ("a.laz", lambda name: Path(name).touch(), "empty"),
        ("a.npy", lambda name: Path(name).write_text("1 2 3\n4 5 6\n"), "not a whole NumPy file"),
        ("a.las", lambda name: Path(name).write_text("1 2 3\n4 5 6\n"), "signature"),
        ("a.npy", lambda name: (np.save(name, POINTS), cut(name, 24)), "not a whole NumPy file"),
        ("a.npz", lambda name: (np.savez(name, POINTS), cut(name, 24)), "not a whole NumPy file"),
        ("a.las", lambda name: (save_las(name), cut(name, 34)), "cut short"),
        ("a.las", lambda name: (save_las(name), cut(name, 40)), "cut short"),
        ("a.laz", lambda name: (save_las(name), cut(name, 40)), "cut short"),
        ("a.npy", lambda name: np.save(name, POINTS.T), r"\(3, 50\)"),
        ("a.npy", lambda name: np.save(name, POINTS[:, 0]), r"\(50,\)"),
        ("a.npy", lambda name: np.save(name, POINTS * np.nan), "finite"),
        ("a.npz", lambda name: np.savez(name, a=POINTS, b=POINTS), "--key"),
        ("a.npz", lambda name: np.savez(name, pos=POINTS, ptr=[0, 9]), "'ptr' must rise"),
    ],
)
def test_a_bad_cloud_gets_its_cause(example, script, name, make, cause):
    make(name)
    assert_refused(example, script, name, cause)


@pytest.mark.parametrize(
    ("script", "arrays", "cause"),
    [
        ("classification", {"pos": POINTS, "y": [1]}, "ten or more clouds"),
        ("classification", {"pos": POINTS.reshape(10, 5, 3), "y": [0, 1]}, "its 10 clouds"),
        ("segmentation", {"pos": POINTS}, "'y' .* found none"),
        ("segmentation", {"pos": POINTS, "y": np.zeros(50)}, "classes, not 1"),
        ("segmentation", {"pos": POINTS, "y": np.arange(50) % 2}, "1,024 or more points"),
        ("lidar", {"pos": POINTS[:, :2]}, "no z"),
    ],
)
def test_a_cloud_that_does_not_suit_the_job(example, script, arrays, cause):
    np.savez("a.npz", **arrays)
    assert_refused(example, script, "a.npz", cause)


@pytest.mark.parametrize("script", ["force_field", "gallery"])
def test_a_bad_structure_gets_its_cause(example, script):
    assert_refused(example, script, "a.xyz", "No such file")
    ase.io.write("a.xyz", [bulk("Cu", cubic=True)] * 5)
    assert_refused(example, "force_field", "a.xyz", "'energy' and 'forces'")
    Path("a.xyz").write_text("".join(Path("a.xyz").read_text().splitlines(True)[:-1]))
    assert_refused(example, script, "a.xyz", "3 atoms, expected 4")
    Path("a.what").write_text("nothing")
    assert_refused(example, script, "a.what", "format")
