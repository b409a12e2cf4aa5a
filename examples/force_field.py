"""Trains a force field on energies and forces: by default, EMT's for shaken Cu-Ag-Au crystals."""

from __future__ import annotations

from typing import Any

import files
import numpy as np
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP
from tqdm import trange

import pyg_knn
from pyg_knn.transforms import PeriodicRadiusGraph

CUTOFF, WIDTH, BASES, ELEMENTS = 5.0, 32, 24, 119  # the cutoff is in Å


class ForceField(nn.Module):
    """Continuous-filter convolutions, as in SchNet. Forces are the energy's gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(ELEMENTS, WIDTH)
        self.filters = nn.ModuleList(nn.Linear(BASES, WIDTH, bias=False) for _ in range(2))
        self.updates = nn.ModuleList(MLP([WIDTH] * 3, act="silu", norm=None) for _ in range(2))
        self.head = MLP([WIDTH, WIDTH, 1], act="silu", norm=None)

    def forward(self, data: Any) -> tuple[Tensor, Tensor]:
        """Each structure's energy per atom, and each atom's force."""
        pos, (neighbour, centre) = data.pos.detach().requires_grad_(), data.edge_index
        vectors = pyg_knn.edge_vectors(pos, data.edge_index, data.edge_shift, data.cell, data.batch)
        length = vectors.float().norm(dim=1, keepdim=True) / CUTOFF
        peaks = torch.linspace(0, 1, BASES, device=pos.device)
        bases = (-(0.5 * BASES * (length - peaks)).square().clamp_max(30)).exp()
        bases = bases * (1 + (torch.pi * length).cos())
        x = self.embed(data.z)
        for weigh, update in zip(self.filters, self.updates, strict=True):
            messages = x.index_select(0, neighbour) * weigh(bases)
            x = x + update(pyg_knn.scatter(messages, centre, dim=0, dim_size=len(x)) / 4)
        energies = self.head(x)[:, 0]
        (slope,) = torch.autograd.grad(energies.sum(), pos, create_graph=self.training)
        return pyg_knn.segment_csr(energies, data.ptr, reduce="mean"), -slope.float()


def alloys(count: int) -> list[Any]:
    random, structures = np.random.default_rng(0), []
    for _ in trange(count, desc="Computing EMT"):
        kinds = random.choice(3, 18, p=random.dirichlet([1, 1, 1]))
        atoms = bulk("Cu", a=np.array([3.6, 4.07, 4.06])[kinds].mean()).repeat((3, 3, 2))
        atoms.numbers = np.array([29, 47, 79])[kinds]
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(random.uniform(0.02, 0.15), rng=random)
        atoms.calc = EMT()
        atoms.get_forces()
        structures.append(atoms)
    return structures


def as_data(atoms: Any) -> Data:
    if atoms.calc is None or not {"energy", "forces"} <= set(atoms.calc.results):
        raise ValueError("every structure needs an 'energy' and 'forces', under those names")
    data = Data(
        z=torch.tensor(atoms.numbers),
        pos=torch.tensor(atoms.positions),
        cell=torch.tensor(atoms.cell.array),
        pbc=torch.tensor(atoms.pbc),
        energy=torch.tensor([atoms.calc.results["energy"] / len(atoms)], dtype=torch.float64),
        force=torch.tensor(atoms.calc.results["forces"]).float(),
    )
    if not all(value.isfinite().all() for value in data.values()):
        raise ValueError("a structure holds NaN or infinity")
    return PeriodicRadiusGraph(CUTOFF)(data)


def main() -> None:
    file_help = "structures with energies and forces, in any format that ASE reads"
    parser = files.parser(__doc__, "force_field.png", file_help, has_key=False)
    parser.add_argument("--epochs", type=files.positive, default=40)
    parser.add_argument("--crystals", type=files.positive, default=500, help="to make up")
    options = parser.parse_args()
    torch.manual_seed(0)
    with files.reading(options):
        count = max(options.crystals, 5)
        structures = files.read_structures(options.file) if options.file else alloys(count)
        dataset = [as_data(structures[i]) for i in torch.randperm(len(structures))]
        if len(dataset) < 5:
            raise ValueError(f"expected five or more structures, not {len(dataset)}")

    # The network learns what is left after a constant for each element.
    cut = len(dataset) // 5
    shares = torch.stack([d.z.bincount(minlength=ELEMENTS).double() / len(d.z) for d in dataset])
    energies = torch.cat([data.energy for data in dataset])
    rest = energies - shares @ (shares[cut:].pinverse() @ energies[cut:])
    for data, energy in zip(dataset, rest.float(), strict=True):
        data.energy = energy[None]
    loader = DataLoader(dataset[cut:], 8, shuffle=True)

    model = ForceField().to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.epochs * len(loader))
    losses, error = torch.zeros(options.epochs, device=options.device), nn.functional.mse_loss
    for epoch in trange(options.epochs, desc="Training"):
        for data in loader:
            energy, force = model(data := data.to(options.device))
            loss = 10 * error(energy, data.energy) + error(force, data.force)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses[epoch] += loss.detach() / len(loader)
    print(f"Loss {losses[0]:.4f} -> {losses[-1]:.4f} on {options.device}")

    batches = (data.to(options.device) for data in DataLoader(dataset[:cut], 32))
    columns = zip(*((d.energy, d.force, *model.eval()(d)) for d in batches), strict=True)
    values = [1000 * torch.cat(column).detach().flatten().cpu() for column in columns]
    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = zip(("energy", "force"), ("meV/atom", "meV/Å"), values[:2], values[2:], strict=True)
    for axes, (name, unit, truth, guess) in zip(figure.subplots(1, 2), panels, strict=True):
        summary = f"Held-out {name} error {(guess - truth).abs().mean():.1f} {unit}"
        print(f"{summary}; a constant gives {truth.abs().mean():.1f}")
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.scatter(truth, guess, s=8, alpha=0.6, linewidths=0)
        axes.set(title=summary, xlabel=f"True, {unit}", ylabel=f"Predicted, {unit}", aspect=1)
    figure.savefig(options.picture, format="png")
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
