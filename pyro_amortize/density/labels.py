"""Finding the labels, such as a mixture's components, that a model's latent sites can be permuted by."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.program.checks import trial_points
from pyro_amortize.program.execution import Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program


@dataclass(frozen=True)
class SiteLabels:
    """The `Labels` that index these `axes`, each the name of a latent site and one of its dimensions."""

    program: Program
    data: Datasets
    axes: tuple[tuple[str, int], ...]

    @classmethod
    @torch.no_grad()
    def of(
        cls, program: Program, data: Datasets, max_labels: int = 20, tries: int = 16
    ) -> "SiteLabels | None":
        """The largest set of axes of one length whose permutation keeps the first data set's density."""
        latent, first = data.layout.latent, data[:1]
        z = trial_points(program, first, 5)[:, 1:]
        for count in sorted(
            {size for site in latent.values() for size in site.shape if 1 < size <= max_labels}
        ):
            axes = [
                (name, dim) for name in latent for dim, size in enumerate(latent[name].shape) if size == count
            ]
            subsets = (own for size in range(len(axes), 0, -1) for own in itertools.combinations(axes, size))
            # A swap and a cycle generate all permutations.
            order = torch.tensor([[1, 0, *range(2, count)], [*range(1, count), 0]] * 2, device=z.device)[None]
            for subset in itertools.islice(subsets, tries):
                labels = cls(program, first, subset)
                if len(labels.coordinates) and labels.is_symmetric(z, order).all():
                    return replace(labels, data=data)
        return None

    @property
    def coordinates(self) -> Tensor:
        layout = self.data.layout
        places = layout.unpack(torch.arange(layout.size, device=self.program.model.device)[None, None])
        rows = [
            places[name][0, 0].movedim(dim, -1).reshape(-1, places[name].shape[2 + dim]).long()
            for name, dim in self.axes
            if layout.unconstrained_shapes[name][dim : dim + 1] == layout.latent[name].shape[dim : dim + 1]
            and sum(other == name for other, _ in self.axes) == 1
        ]
        return torch.cat(rows) if rows else torch.empty(0)

    def select(self, rows: Tensor) -> "SiteLabels":
        return replace(self, data=self.data[rows])

    def permuted(self, z: Tensor, order: Tensor) -> Tensor:
        values: Values = self.program.constrain(self.data, z)[0]
        for name, dim in self.axes:
            moved = values[name].movedim(2 + dim, 2)
            index = order.view(*order.shape, *[1] * (moved.dim() - 3))
            values[name] = moved.take_along_dim(index, 2).movedim(2, 2 + dim)
        return self.program.unconstrain(self.data, values).to(z.dtype)

    def is_symmetric(self, z: Tensor, order: Tensor) -> Tensor:
        both = torch.cat([z, self.permuted(z, order)], 1)
        log_jacobian = sum(self.program.constrain(self.data, both)[1].values())
        before, after = (self.program.log_joint(self.data, both) - log_jacobian).chunk(2, 1)
        rounding = 32 * torch.finfo(z.dtype).eps * before.abs()
        return ((after - before).abs() < CRITERIA.max_label_gap + rounding).all(1)
