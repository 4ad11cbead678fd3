"""Multilevel models and latent series: q(z | data) = q(hyperparameters | data) q(field | hyperparameters)."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.density.field import Field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.separate import traceable
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig, Conditioned, require_sizes
from pyro_amortize.guides.data_moments import moments, present_values
from pyro_amortize.nn.estimators import Estimator, EstimatorOptions, Regime
from pyro_amortize.nn.factors import residual_loss
from pyro_amortize.nn.whitening import Pushforward, Whitened, heavy_log_prob, heavy_noise
from pyro_amortize.program.layout import Layout
from pyro_amortize.randomness import choices
from pyro_amortize.samplers.hierarchies import has_other_field_mode, has_other_hyper_mode
from pyro_amortize.samplers.nested_laplace import NestedLaplace, anchor_design
from pyro_amortize.samplers.tensors import gather_rows
from pyro_amortize.summaries.layers import ResidualMLP, Scaler, squash
from pyro_amortize.training.examples import Batch

PROPOSALS, TARGETS, TAIL_SHARE = 127, 24, 0.6  # in training
PROPOSED_TAIL_SHARE = 0.2


@dataclass(frozen=True)
class MultilevelConfig(AmortizerConfig):
    """The sizes of a `MultilevelAmortizer`. None depends on the number of groups or rows.

    Attributes:
        hyper: The number of coordinates of each site outside the field.
        grouped: As in `Field`.
    """

    hyper: dict[str, int]
    grouped: dict[str, int]
    estimator: EstimatorOptions
    width: int = 64

    @classmethod
    def chosen(cls, field: Field, layout: Layout, options: EstimatorOptions) -> "MultilevelConfig":
        hyper = {name: layout.sizes[name] for name in field.hyper}
        return cls(hyper, field.grouped, options.resolved(sum(hyper.values()), Regime()))

    def build(self, own: nn.Module | None) -> "MultilevelAmortizer":
        return MultilevelAmortizer(self)


class MultilevelAmortizer(Amortizer[Conditioned]):
    """An estimator of the hyperparameters' marginal, and a `NestedLaplace` fit of the field given them.

    The network does not read the data. It reads the Laplace marginal at the fit's anchors, and learns what
    the normal through them misses: the neck of a funnel, a plateau under a vague prior, the bias for binary
    data. So it has the same inputs for any design, crossed or nested, and for any size.

    Attributes:
        start: The hyperparameters from which each fit begins.
    """

    config: MultilevelConfig
    start: Tensor

    def __init__(self, config: MultilevelConfig) -> None:
        super().__init__()
        self.config, size = config, sum(config.hyper.values())
        self.field = Field(list(config.hyper), config.grouped)
        self.register_buffer("start", torch.zeros(size, dtype=torch.float64))
        self.scaler = Scaler(len(anchor_design(size, self.start)) - 1 + size * (size + 3) // 2)
        self.trunk = ResidualMLP(len(self.scaler.centre), config.width, config.width, 1)
        self.estimator = config.estimator.build(size, config.width)

    @property
    def estimators(self) -> list[Estimator]:
        return [self.estimator]

    def laplace(self, joint: JointDensity) -> NestedLaplace:
        layout = joint.data.layout
        self.require_layout(layout)
        split = self.field.split(layout, self.start.device)
        start = self.start.new_zeros(len(joint), layout.size).index_copy(
            1, split.hyper, self.start.expand(len(joint), -1)
        )
        return NestedLaplace.fit(traceable(joint), split, start.to(layout.dtype))

    @torch.no_grad()
    def forward(self, joint: JointDensity, steps: int | None = None) -> Conditioned:
        fit = self.laplace(joint)
        return Conditioned(self.posteriors(fit, steps), _summarise(joint, fit))

    def posteriors(self, fit: NestedLaplace, steps: int | None = None) -> "Nested":
        return Nested(Whitened(fit.loc, fit.scale, self._context(_describe(fit)), self.estimator, steps), fit)

    def loss(self, rng: Generator, batch: Batch, progress: float) -> Tensor:
        """`batch` comes from `examples`."""
        return residual_loss(
            rng, self.estimator, batch["residual"], self._context(batch["description"]), progress
        )

    def examples(self, rng: Generator, joint: JointDensity, truth: Tensor) -> Batch:
        """The fit to each simulation, and whitened posterior draws of its hyperparameters.

        They are resampled among proposals and the `truth` (B, 1, d), which keeps each one exact (Andrieu,
        Doucet and Holenstein 2010, https://doi.org/10.1111/j.1467-9868.2009.00736.x).
        """
        fit = self.laplace(joint)
        noise = heavy_noise(
            rng, truth.new_empty(len(fit), PROPOSALS, len(self.start)).normal_(generator=rng), TAIL_SHARE
        )[0]
        z, log_q = fit.complete(rng, fit.loc[:, None] + noise @ fit.scale.mT)
        residual = torch.cat([fit.whiten(fit.split.part(truth)[0]), noise], 1)
        log_q = torch.cat([fit.conditional_log_prob(truth), log_q], 1) + heavy_log_prob(residual, TAIL_SHARE)
        log_weights = (fit.target(torch.cat([truth, z], 1)) - log_q).nan_to_num(-1e30, -1e30, -1e30)
        residual = gather_rows(residual, choices(rng, log_weights.softmax(1), TARGETS))
        examples = {"description": _describe(fit), "residual": residual.float()}
        usable = fit.log_marginal[:, 0].isfinite() & residual.isfinite().flatten(1).all(1)
        return {
            name: value[usable] for name, value in (examples | {"summary": _summarise(joint, fit)}).items()
        }

    def require_layout(self, layout: Layout) -> None:
        require_sizes(self.config.hyper, layout)

    def describe(self) -> list[str]:
        hyper, grouped = (", ".join(names) for names in (self.config.hyper, self.config.grouped))
        return [
            f"estimator: {type(self.estimator).__name__} over {hyper}; it reads their Laplace marginal",
            "the other latents: a skewed normal given those, fitted to the density's gradients",
            *[f"in independent groups: {grouped}"] * bool(grouped),
        ]

    def _context(self, description: Tensor) -> Tensor:
        return self.trunk(squash(self.scaler(description)))


@dataclass(frozen=True)
class Nested(Pushforward):
    """The hyperparameters come from `top`, and the field from `fit`.

    It always has a density. That of a consistency model is its teacher's, which then makes the weighed draws.
    """

    top: Whitened
    fit: NestedLaplace

    @property
    def has_density(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.top)

    def select(self, rows: Tensor) -> Self:
        return replace(self, top=self.top.select(rows), fit=self.fit.select(rows))

    def defensive(self) -> Self:
        """Scales have long tails, and heavy ones cost little in so few coordinates."""
        return super().defensive() if self.tail_share else replace(self, tail_share=PROPOSED_TAIL_SHARE)

    @torch.no_grad()
    def sample(self, rng: Generator, n: int) -> Tensor:
        return self.fit.complete(rng, self.top.sample(rng, n))[0]

    @torch.no_grad()
    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        hyper, log_top = self._top_with_density.sample_and_log_prob(rng, n)
        z, log_q = self.fit.complete(rng, hyper)
        return z, log_q + log_top

    def log_prob(self, z: Tensor) -> Tensor:
        return self._top_with_density.log_prob(z[..., self.fit.split.hyper]) + self.fit.conditional_log_prob(
            z
        )

    @torch.no_grad()
    def transport(self, noise: Tensor) -> Tensor:
        top, rest = self.fit.split.part(noise)
        return self.fit.transport(self.top.transport(top), rest.to(self.fit.loc.dtype))

    @torch.no_grad()
    def covers_all_modes(self, rng: Generator) -> Tensor:
        return ~(has_other_field_mode(rng, self.fit) | has_other_hyper_mode(rng, self.fit, self))

    @property
    def _top_with_density(self) -> Whitened:
        top = replace(self.top, tail_share=self.tail_share)
        return top if top.has_density else replace(top, estimator=top.estimator.with_density(), steps=None)


def _describe(fit: NestedLaplace) -> Tensor:
    """The hyperparameters' normal, and by how much the Laplace marginal differs from it at each anchor."""
    size, diagonal = fit.loc.shape[1], fit.scale.diagonal(dim1=1, dim2=2)
    rows, columns = torch.tril_indices(size, size, -1, device=diagonal.device)
    normal = anchor_design(size, diagonal).square().sum(1) / 2
    excess = (fit.log_marginal - fit.log_marginal[:, :1] + normal)[:, 1:].nan_to_num(0).clamp(-100, 100)
    slopes = (fit.scale / diagonal[..., None])[:, rows, columns]
    return torch.cat([excess.asinh(), fit.loc, diagonal.log(), slopes], 1)


def _summarise(joint: JointDensity, fit: NestedLaplace) -> Tensor:
    """Outliers are known by the fit, and by the moments of the data and of the field's mode."""
    observed = torch.cat([fit.mode[:, :0], *present_values(joint.data)], 1)
    height = fit.log_marginal[:, :1] / observed.isfinite().sum(1, keepdim=True).clamp_min(1)
    parts = [fit.loc, fit.scale.diagonal(dim1=1, dim2=2).log(), height, moments(fit.mode), moments(observed)]
    return torch.cat(parts, 1).float().nan_to_num(0)
