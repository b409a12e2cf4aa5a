"""The transforms in datasets and loaders."""

import inspect
import pickle

import pytest
import torch
from collation import assert_same
from oracles import brute_graph
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Center, Compose

from pyg_knn import transforms

# For each argument that changes a result, a first value and another.
VALUES = {
    **dict.fromkeys(["loop", "force_undirected", "cosine", "random_start"], (False, True)),
    **dict.fromkeys(["k", "max_num_neighbors", "num_samples"], (3, 4)),
    **dict.fromkeys(["r", "ratio"], (0.5, 0.5000001)),
    **dict.fromkeys(["size", "start", "end"], (0.5, torch.tensor([0.5, 0.5000001]))),
    "flow": ("source_to_target", "target_to_source"),
    "keep": ("first", "nearest"),
    "attr": ("pos", "x"),
    "distance": (None, "length"),
}


@pytest.mark.parametrize("name", transforms.__all__)
def test_repr_shows_what_changes_the_result_and_survives_pickling(name):
    kind = getattr(transforms, name)
    parameters = inspect.signature(kind).parameters
    needed = {key: VALUES[key][0] for key, p in parameters.items() if p.default is p.empty}
    for key in parameters:
        others = needed | ({"ratio": 1} if key == "random_start" else {})
        made = [kind(**others | {key: value}) for value in VALUES.get(key, (1, 4))]
        texts = {repr(pickle.loads(pickle.dumps(transform))) for transform in made}
        assert len(texts) == (1 if key == "num_workers" else 2)


class Clouds(InMemoryDataset):
    def __init__(self, root, **options):
        super().__init__(root, log=False, **options)
        self.load(self.processed_paths[0])

    @property
    def processed_file_names(self):
        return "clouds.pt"

    def process(self):
        examples = [
            Data(pos=torch.rand(size, 3), y=torch.randint(4, (size,)), cell=torch.eye(3))
            for size in (9000, 40, 7, 900, 1, 300)
        ]
        self.save([self.pre_transform(example) for example in examples], self.processed_paths[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_dataset_with_workers(tmp_path):
    pre_transform = Compose([Center(), transforms.KNNGraph(3)])
    dataset = Clouds(str(tmp_path), pre_transform=pre_transform, transform=transforms.KNNGraph(8))
    assert dataset.get(1).edge_index.equal(brute_graph(dataset.get(1).pos, 3))
    batches = list(DataLoader(dataset[1:5], batch_size=2, num_workers=2, timeout=120))
    assert len(batches) == 2
    for batch in batches:
        assert batch.edge_index.equal(brute_graph(batch.pos, 8, batch.batch))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "graph",
    [
        transforms.RadiusGraph(0.2, max_num_neighbors=16, distance="length"),
        transforms.PeriodicRadiusGraph(0.2, distance="length"),
        transforms.PeriodicKNNGraph(12),
    ],
    ids=["radius", "periodic radius", "periodic knn"],
)
def test_workers_give_what_transforming_after_collation_does(device, tmp_path, graph):
    sampling = transforms.FarthestPointSampling(0.6, random_start=False)
    pipeline = Compose([transforms.GridSampling(0.03), sampling, graph])
    raw, transformed = (
        Clouds(str(tmp_path), pre_transform=Center(), transform=t) for t in (None, pipeline)
    )
    from_workers = list(DataLoader(transformed, batch_size=3, num_workers=2, timeout=120))
    for expected, batch in zip(from_workers, DataLoader(raw, batch_size=3), strict=True):
        assert_same(pipeline(batch.to(device)).cpu(), expected)
        assert expected.num_edges > expected.num_nodes
