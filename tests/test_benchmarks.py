import dataclasses
from pathlib import Path

import pytest
import torch

import pyg_knn

# For each family: k and r, and how to spoil an answer for one of three examples.
FAMILIES = {
    "knn": (5, 0, lambda table: torch.cat([table[:1].clamp_max(50), table[1:]])),
    "radius": (8, 0.3, lambda edges: edges[:, edges[1] >= 100]),
    "periodic": (0, 0.6, lambda edges: edges[:, (edges[1] >= 100) | (edges[2] < 1)]),
    "fps": (20, 0, lambda picked: torch.cat([picked[:20] / 2, picked[20:]])),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_benchmark_tells_right_answers_from_wrong_ones(device, monkeypatch, kind):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import families, workloads

    k, r, spoil = FAMILIES[kind]
    case, points = workloads.Case("uniform", 3, 100, 3, k, r), torch.rand(3, 100, 3, device=device)
    share_right = families.FAMILIES[kind].check(points, case)
    for entry in families.FAMILIES[kind].ours.values():
        contender = entry(points, case)
        answer = contender.answer(contender.run())
        assert share_right(answer) == 1
    assert 0.4 < share_right(spoil(answer)) < 0.95


@pytest.mark.parametrize("kind", ["topk", "cdist", "pdist"])
def test_so_it_does_for_selection_and_distances(device, monkeypatch, kind):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import families, workloads

    family = families.FAMILIES[kind]
    for case in workloads.CASES[kind].values():
        case = dataclasses.replace(case, examples=5, size=50, k=4)
        values = family.draw(case, 0, torch.device(device))
        share_right = family.check(values, case)
        for entry in family.ours.values():
            contender = entry(values, case)
            answer = contender.answer(contender.run())
            assert share_right(answer) == 1 and share_right(answer.flip(-1)) < 0.1


@pytest.mark.filterwarnings("ignore:.*(torch-scatter|beta)")
@pytest.mark.parametrize("kind", ["scatter", "softmax", "gather_reduce", "layer"])
def test_so_it_does_for_reductions_and_layers(device, monkeypatch, kind):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import families, workloads

    family = families.FAMILIES[kind]
    for case in workloads.CASES[kind].values():
        sizes = {"examples": 2, "size": 30} if kind == "layer" else {"size": 200, "groups": 20}
        case = dataclasses.replace(case, **sizes)
        values = family.draw(case, 0, torch.device(device))
        share_right = family.check(values, case)
        for entry in family.ours.values():
            contender = entry(values, case)
            answer = contender.answer(contender.run())
            assert share_right(answer) == 1 and share_right(answer + 1) < 0.1


def test_the_sweep_reaches_every_public_name(device, enabled, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks.sweep import trials

    reached = {"enable", "disable"}
    for family, names in trials.FAMILIES.items():
        for key in trials.keys([family], len(names)):
            workload, trial = trials.drawn(key, 0, torch.device(device), [], sizes=(10, 300))
            assert trial.is_right(trial.run()), workload
            reached.add(workload.split()[0])
    assert reached > {*pyg_knn.__all__, *pyg_knn.nn.__all__, *pyg_knn.transforms.__all__}
