from pathlib import Path

import torch


def test_the_benchmark_tells_right_answers_from_wrong_ones(device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import knn, measure

    points = torch.rand(3, 100, 3, device=device)
    reference = measure.Reference(points, 5)
    for entry in knn.OURS.values():
        contender = entry(points, 5)
        neighbours = contender.neighbours(contender.run())
        assert reference.share_right(neighbours) == 1
    neighbours[0, :, -1] = neighbours[0, :, -2]
    assert 0.5 < reference.share_right(neighbours) < 0.8
