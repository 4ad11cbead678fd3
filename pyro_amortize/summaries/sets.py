"""Summaries of exchangeable rows."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyro_amortize.summaries.base import (
    AttentionBlock,
    RowNetwork,
    Summary,
    blank_absent,
    mean_of_present,
    require_whole_heads,
)
from pyro_amortize.summaries.layers import ResidualMLP


@dataclass(frozen=True)
class DeepSet(Summary):
    """rho(mean_i phi(row_i)), where phi and rho are MLPs (Zaheer et al. 2017). The default for sets.

    Attributes:
        width: Of the hidden layers.
        depth: The layers of phi.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "set"
    row_work: ClassVar[float] = 1e-6
    width: int = 48
    depth: int = 2
    out_features: int = 32

    def _network(self, columns: int) -> RowNetwork:
        return DeepSetNetwork(columns, self)


@dataclass(frozen=True)
class SetTransformer(Summary):
    """Attention between rows through inducing points, at a cost linear in the rows (Lee et al. 2019).

    Attributes:
        width: Of the hidden layers; a multiple of `heads`.
        depth: The rounds of attention.
        heads: Of each attention layer.
        inducing_points: The learned vectors through which the rows see each other.
        out_features: The length of the summary.
    """

    form: ClassVar[str] = "set"
    width: int = 32
    depth: int = 1
    heads: int = 2
    inducing_points: int = 8
    out_features: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole_heads(self.width, self.heads)

    def _network(self, columns: int) -> RowNetwork:
        return SetTransformerNetwork(columns, self)


class DeepSetNetwork(RowNetwork):
    """The network that `DeepSet` builds."""

    def __init__(self, columns: int, sizes: DeepSet) -> None:
        super().__init__(sizes.out_features)
        self.embed = _row_mlp(columns, sizes.width, sizes.depth)
        self.read = ResidualMLP(sizes.width, sizes.out_features, sizes.width, 1)

    def _summarise(self, rows: Tensor, present: Tensor) -> Tensor:
        return self.read(mean_of_present(self.embed(rows), present))

    def pool_groups(self, rows: Tensor, present: Tensor, group: Tensor, num_groups: int) -> Tensor:
        """Summarise each group's rows as a set: (B, num_groups, out_features), with zeros for an empty group.

        `group` (B, N) holds each row's index, which is ignored where the row is absent.
        """
        features = self.embed(blank_absent(rows, present))
        batch, _, width = features.shape
        if ((group < 0) | (group >= num_groups))[present].any():
            raise ValueError(f"A group index is outside 0 to {num_groups - 1}.")
        # Absent rows go to one spare slot at the end.
        spare = batch * num_groups
        offsets = num_groups * torch.arange(batch, device=group.device)[:, None]
        slots = torch.where(present, group + offsets, spare).flatten()
        sums = features.new_zeros(spare + 1, width).index_add(0, slots, features.flatten(0, 1))[:-1]
        counts = torch.bincount(slots, minlength=spare + 1)[:-1, None]
        summaries = self.read(sums / counts.clamp_min(1)).masked_fill(counts == 0, 0.0)
        return summaries.unflatten(0, (batch, num_groups))


class SetTransformerNetwork(RowNetwork):
    """The network that `SetTransformer` builds."""

    def __init__(self, columns: int, sizes: SetTransformer) -> None:
        super().__init__(sizes.out_features)
        width = sizes.width
        self.embed = _row_mlp(columns, width, 2)
        self.inducing_points = nn.Parameter(torch.randn(sizes.depth, sizes.inducing_points, width))
        self.gathers = nn.ModuleList(AttentionBlock(width, sizes.heads) for _ in range(sizes.depth))
        self.spreads = nn.ModuleList(AttentionBlock(width, sizes.heads) for _ in range(sizes.depth))
        self.seed = nn.Parameter(torch.randn(1, width) / width**0.5)
        self.pool = AttentionBlock(width, sizes.heads)
        self.read = ResidualMLP(2 * width, sizes.out_features, width, 1)

    def _summarise(self, rows: Tensor, present: Tensor) -> Tensor:
        hidden = self.embed(rows)
        for points, gather, spread in zip(self.inducing_points, self.gathers, self.spreads, strict=True):
            hidden = spread(hidden, gather(points.expand(len(rows), -1, -1), hidden, present))
        attended = self.pool(self.seed.expand(len(rows), -1, -1), hidden, present)[:, 0]
        # Sufficient statistics are mostly plain means, which attention would have to learn.
        return self.read(torch.cat([attended, mean_of_present(hidden, present)], -1))


def _row_mlp(columns: int, width: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_features in [columns] + [width] * (depth - 1):
        linear = nn.Linear(in_features, width)
        # Torch's default starts so near to linear that the pooled vector would hold little but the mean.
        nn.init.kaiming_uniform_(linear.weight)
        layers += [linear, nn.SiLU()]
    return nn.Sequential(*layers)
