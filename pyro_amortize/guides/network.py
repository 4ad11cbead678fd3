"""All that a guide learns: q(z | data) = q(discrete) q(global | discrete) prod_g q(local_g | global)."""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.errors import DataError
from pyro_amortize.estimators import Estimator, EstimatorOptions
from pyro_amortize.guides.encoder import Encoder, Inputs
from pyro_amortize.guides.factors import Categories, Conditional, Corrector
from pyro_amortize.guides.frames import Frame
from pyro_amortize.guides.tables import Table
from pyro_amortize.guides.unframed import Unframed, leaves_a_direction_open
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Layout, join
from pyro_amortize.summaries import Summary
from pyro_amortize.summaries.scaling import Scaler

WIDTH, LOCAL_WIDTH = 96, 48
MOST_CATEGORIES = 1024


@dataclass
class Blueprint:
    """The sizes from which a network can be built again. It holds only JSON values."""

    tables: list[Table]
    widths: dict[str, int]
    summary_width: int
    shapes: dict[str, list[int]]  # of the latent sites, less the dimension that runs over groups
    global_size: int
    local_size: int
    budget: int | None  # the number of simulations, if it was limited
    categorical: dict[str, int] = field(default_factory=dict)  # position in z: number of values
    corrected: bool = False  # whether the whitening comes from the density's gradients
    framed: bool = True  # whether each data set has a whitening of its own

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Blueprint":
        return cls(**{**fields, "tables": [Table.from_dict(table) for table in fields["tables"]]})


class Network(nn.Module):
    def __init__(self, blueprint: Blueprint, encoder: Encoder, options: EstimatorOptions) -> None:
        super().__init__()
        self.blueprint, self.encoder, self.options = blueprint, encoder, options
        features, summary, budget = blueprint.widths["features"], blueprint.summary_width, blueprint.budget
        counts = list(blueprint.categorical.values())
        self.discrete_at = [int(position) for position in blueprint.categorical]
        self.continuous_at = [i for i in range(blueprint.global_size) if i not in self.discrete_at]
        self.categories = Categories(counts, features + summary, WIDTH) if counts else None
        # With no continuous latent, one dummy coordinate keeps every path the same.
        size = max(len(self.continuous_at), 1)
        width = max(WIDTH, min(2 * size, 256))
        staged = budget is not None and not (summary or counts or blueprint.local_size)
        features += len(counts) + sum(counts)
        self.main = (
            Conditional(features, summary, size, width, options, budget, staged)
            if blueprint.framed
            else Unframed(features, summary, size, options, budget)
        )
        self.local = None
        self.global_scaler = Scaler(blueprint.global_size if blueprint.local_size else 0)
        if blueprint.local_size:
            known = blueprint.widths["group_features"] + blueprint.global_size + blueprint.tables[0].columns
            self.local = Conditional(
                known, encoder.member_width, blueprint.local_size, LOCAL_WIDTH, options, budget
            )
        self.corrector = self.new_corrector() if blueprint.corrected else None

    @classmethod
    def rebuilt(
        cls, blueprint: Blueprint, summary: Summary | nn.Module | None, options: EstimatorOptions
    ) -> "Network":
        """An untrained network of the same sizes."""
        return cls(blueprint, Encoder(blueprint.tables, blueprint.widths, summary), options)

    @classmethod
    def started(
        cls,
        encoder: Encoder,
        layout: Layout,
        pilot: list[Inputs],
        options: EstimatorOptions,
        budget: int | None,
    ) -> "Network":
        """A network whose linear parts are fitted to the pilot examples."""
        with torch.no_grad():
            summary_width = encoder({name: value[:2] for name, value in pilot[0].items()})[0].shape[1]
        sizes = (layout.global_size, layout.local_size)
        blueprint = Blueprint(
            encoder.tables,
            encoder.widths,
            summary_width,
            _shapes(layout),
            *sizes,
            budget,
            _categorical(layout),
        )
        network = cls(blueprint, encoder, options).to(pilot[0]["z"].device)
        network._fit_skips(pilot)
        return network

    def unframed_rival(self, pilot: list[Inputs]) -> "Network | None":
        """An untrained copy with no whitening, where that might do better."""
        if self.blueprint.budget is None or self.local or self.categories or self.encoder.own is not None:
            return None
        features, z = torch.cat([p["features"] for p in pilot]), torch.cat([p["z"][:, 0] for p in pilot])
        if not leaves_a_direction_open(self.main.skip, features, z):
            return None
        rival = Network(replace(self.blueprint, framed=False), deepcopy(self.encoder), self.options).to(
            z.device
        )
        assert isinstance(rival.main, Unframed)
        rival.main.fit(self.main.skip, z)
        return rival

    def frame(self, batch: Inputs) -> Frame:
        """The main factor's frames, for a network with no categorical head."""
        return self.main(batch["features"], self.encoder(batch)[0], batch["z"].dtype)

    @property
    def estimators(self) -> list[Estimator]:
        return [factor.estimator for factor in (self.main, self.local) if factor is not None]

    def freeze(self) -> None:
        """End training. The user's own module stays trainable, for the next fit."""
        own = {id(parameter) for parameter in (self.encoder.own or nn.Identity()).parameters()}
        for parameter in self.eval().parameters():
            if id(parameter) not in own:
                parameter.requires_grad_(False)

    def new_corrector(self) -> Corrector:
        factor = self.local or self.main
        assert isinstance(factor, Conditional)
        return Corrector(factor.size, factor.trunk.out_features, self.options)

    def require_layout(self, layout: Layout) -> None:
        for name, shape in _shapes(layout).items():
            if shape != self.blueprint.shapes.get(name):
                raise DataError(
                    f"These arguments give the latent site '{name}' the shape "
                    f"{tuple(layout.sites[name].shape)}, which the guide was not built for. Train a guide on "
                    "arguments of this shape."
                )

    def forward(self, batch: Inputs, progress: float) -> Tensor:
        """The training loss of each example, whose draws of the latents are `batch["z"]`."""
        summary, members = self.encoder(batch)
        z = batch["z"]
        features, context, continuous = self.main_inputs(batch["features"], summary, z)
        loss = self.main.loss(features, context, continuous, progress).view(len(z), -1).mean(1)
        if self.categories:
            log_probs = self.categories(batch["features"], summary)
            loss = loss - self.categories.log_prob(log_probs, z[..., self.discrete_at]).mean(1)
        if self.local and members is not None:
            first = z[:, :1]
            local = self.local.loss(
                *self.local_inputs(batch, members, first), self.local_part(first), progress
            )
            loss = loss + local.view(len(z), -1).mean(1)
        return loss

    def main_inputs(self, features: Tensor, summary: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The main factor's inputs and targets. With discrete latents, each draw has a context of its own."""
        if not self.categories:
            return features, summary, z[..., : self.blueprint.global_size]
        continuous = z[..., self.continuous_at] if self.continuous_at else torch.randn_like(z[..., :1])
        features, summary = self.given_discrete(features, summary, z[..., self.discrete_at])
        return features, summary, continuous.flatten(0, 1)[:, None]

    def given_discrete(self, features: Tensor, summary: Tensor, discrete: Tensor) -> tuple[Tensor, Tensor]:
        assert self.categories is not None
        features, summary = (part.repeat_interleave(discrete.shape[1], 0) for part in (features, summary))
        return torch.cat([features, self.categories.features(discrete).flatten(0, 1)], 1), summary

    def local_inputs(self, inputs: Inputs, members: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The local factor's inputs, with one row for each data set, draw and group."""
        lead = (*z.shape[:2], members.shape[1], -1)
        parts = [
            inputs["group_features"][:, None],
            self.global_scaler(z[..., : self.blueprint.global_size])[:, :, None],
            inputs["features"][:, None, None, : self.blueprint.tables[0].columns],
        ]
        features = torch.cat([part.expand(lead) for part in parts], -1)
        return features.flatten(0, 2), members[:, None].expand(lead).flatten(0, 2)

    def local_part(self, z: Tensor) -> Tensor:
        return z[..., self.blueprint.global_size :].reshape(-1, 1, self.blueprint.local_size)

    @torch.no_grad()
    def _fit_skips(self, pilot: list[Inputs]) -> None:
        parts = []
        for batch in pilot:
            features, _, z = self.main_inputs(batch["features"], batch["features"][:, :0], batch["z"])
            parts.append({"features": features.repeat_interleave(z.shape[1], 0), "z": z.flatten(0, 1)})
        self.main.skip.fit(**join(parts))
        if self.local:
            self.global_scaler.fit(
                torch.cat([batch["z"][:, 0, : self.blueprint.global_size] for batch in pilot])
            )
            parts = []
            for batch in pilot:
                z = batch["z"][:, :1]
                features = self.local_inputs(batch, batch["group_features"][..., :0], z)[0]
                parts.append({"features": features, "z": self.local_part(z)[:, 0]})
            self.local.skip.fit(**join(parts))


def _shapes(layout: Layout) -> dict[str, list[int]]:
    return {
        name: [length for dim, length in enumerate(site.shape) if dim != layout.local.get(name)]
        for name, site in layout.latent.items()
    }


def _categorical(layout: Layout) -> dict[str, int]:
    """The discrete coordinates that one categorical head can serve. Any others are left to the estimator."""
    counts: dict[str, int] = {}
    start = 0
    for name in [] if layout.local else layout.global_sites:
        site, size = layout.latent[name], layout.sizes[name]
        lower, upper = supports.bounds(site.support)
        if site.support.is_discrete and upper is not None and size <= 10:
            found = torch.as_tensor(upper - lower).expand(site.shape).flatten().long().tolist()
            if math.prod([*counts.values(), *found]) <= MOST_CATEGORIES:
                counts |= {str(start + offset): count for offset, count in enumerate(found)}
        start += size
    return counts
