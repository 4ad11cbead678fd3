"""Gradient whitening: an estimator of what a Laplace fit to each posterior misses."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig, Conditioned
from pyro_amortize.guides.npe.network import PosteriorAmortizer, PosteriorConfig
from pyro_amortize.nn.encoder import Inputs
from pyro_amortize.nn.estimators import Estimator, EstimatorOptions, Regime
from pyro_amortize.nn.factorised import Factorised
from pyro_amortize.nn.factors import residual_loss
from pyro_amortize.nn.whitening import Whitened, heavy_log_prob, heavy_noise
from pyro_amortize.program.layout import Layout
from pyro_amortize.randomness import choices
from pyro_amortize.samplers.laplace import GaussianFit, fit_gaussian, group_gradients
from pyro_amortize.summaries.layers import ResidualMLP, Scaler, squash

MAX_CORRELATIONS = 12  # coordinates up to which the estimator is told the fit's correlations
PROPOSALS, TARGETS, TAIL_SHARE = 31, 8, 0.2


@dataclass(frozen=True)
class LaplaceConfig(AmortizerConfig):
    """The sizes of a `LaplaceAmortizer`, and the Newton steps of its fits."""

    base: PosteriorConfig
    estimator: EstimatorOptions
    reads_correlations: bool
    newton_steps: int

    @classmethod
    def chosen(cls, base: PosteriorConfig, options: EstimatorOptions) -> Self:
        size = (base.local or base.main).size
        return cls(base, options.resolved(size, Regime()), size <= MAX_CORRELATIONS, 2 if base.local else 3)

    def build(self, own: nn.Module | None) -> "LaplaceAmortizer":
        return LaplaceAmortizer(self, self.base.build(own))


class LaplaceAmortizer(Amortizer[Conditioned]):
    """z = loc + scale r, where a few Newton steps on the model's gradients give loc and scale.

    The steps start from the whitening of a trained `base`, which is held still. They draw nothing, so q is a
    proper density. In a model with groups each group is fitted, given the global coordinates from `base`.
    """

    config: LaplaceConfig
    stage = "gradients"  # its name in the history

    def __init__(self, config: LaplaceConfig, base: PosteriorAmortizer) -> None:
        super().__init__()
        self.config, self.base = config, base
        factor = config.base.local or config.base.main
        self.scaler = Scaler(
            5 * factor.size + config.reads_correlations * factor.size * (factor.size - 1) // 2
        )
        self.trunk = ResidualMLP(len(self.scaler.centre) + factor.width, factor.width, factor.width, 1)
        self.estimator = config.estimator.build(factor.size, factor.width)

    @property
    def estimators(self) -> list[Estimator]:
        return [self.estimator]

    @property
    def own_module(self) -> nn.Module | None:
        return self.base.own_module

    @torch.no_grad()
    def forward(self, joint: JointDensity, steps: int | None = None) -> Conditioned:
        q, summaries = self.base(joint, steps)
        if not self.config.base.local:
            return Conditioned(self._whitened(self._fit(joint, q), q), summaries)

        def local(rows: Tensor, top: Tensor) -> Whitened:
            return self._whitened(*self._fit_groups(joint, q, rows, top))

        return Conditioned(replace(q, local=local), summaries)

    def loss(self, rng: Generator, batch: Inputs, progress: float) -> Tensor:
        """`batch` comes from `examples`."""
        context = self._context(batch["description"], batch["context"])
        return residual_loss(rng, self.estimator, batch["residual"], context, progress)

    def require_layout(self, layout: Layout) -> None:
        self.base.require_layout(layout)

    def describe(self) -> list[str]:
        return self.base.describe()

    def examples(self, rng: Generator, joint: JointDensity, z: Tensor) -> Inputs:
        """The fit to each simulation, and its true latents `z`, or other posterior draws, whitened by it."""
        fit, head, z = self._fit_simulations(joint, z)
        fitted = replace(head, loc=fit.loc, scale=fit.scale)
        residual = fitted.whiten(self._targets(rng, joint, fitted, z))
        examples = {"description": self._describe(fit), "context": head.context, "residual": residual}
        usable = torch.stack([value.flatten(1).isfinite().all(1) for value in examples.values()]).all(0)
        return {name: value[usable] for name, value in examples.items()}

    def whitening_gain(self, joint: JointDensity, z: Tensor) -> Tensor:
        """How much likelier each true `z` is under the fit than under the base's whitening, in nats."""
        fit, head, z = self._fit_simulations(joint, z)
        return replace(head, loc=fit.loc, scale=fit.scale).student_log_prob(z) - head.student_log_prob(z)

    def _fit(self, joint: JointDensity, head: Whitened) -> GaussianFit:
        return fit_gaussian(joint.value_and_grad, head.loc, head.matrix, self.config.newton_steps)

    def _targets(self, rng: Generator, joint: JointDensity, fitted: Whitened, z: Tensor) -> Tensor:
        return z if self.config.base.local or z.shape[1] > 1 else _more_draws(rng, joint, fitted, z)

    def _fit_groups(
        self, joint: JointDensity, q: Factorised, rows: Tensor, top: Tensor
    ) -> tuple[GaussianFit, Whitened]:
        head, chosen = q.local(rows, top), joint.select(rows)

        def evaluate(points: Tensor) -> tuple[None, Tensor]:
            return None, group_gradients(lambda z: chosen.value_and_grad(z)[1], top.detach(), points)

        return fit_gaussian(evaluate, head.loc.detach(), head.matrix.detach(), self.config.newton_steps), head

    def _fit_simulations(self, joint: JointDensity, z: Tensor) -> tuple[GaussianFit, Whitened, Tensor]:
        q, local = self.base(joint).q, self.config.base.local
        if not local:
            return self._fit(joint, q), q, z
        top, rest = z[:, :1].tensor_split([self.config.base.global_size], 2)
        return *self._fit_groups(joint, q, q.rows, top), rest.reshape(-1, 1, local.size)

    def _whitened(self, fit: GaussianFit, head: Whitened) -> Whitened:
        scale = fit.scale[:, 0] if fit.loc.shape[1] == 1 else fit.scale
        context = self._context(self._describe(fit), head.context)
        return Whitened(fit.loc, scale, context, self.estimator, head.steps)

    def _describe(self, fit: GaussianFit) -> Tensor:
        diagonal = fit.scale.diagonal(dim1=1, dim2=2)
        parts = [fit.asymmetry, fit.loc, diagonal.log()]
        if self.config.reads_correlations:
            rows, columns = torch.tril_indices(
                diagonal.shape[1], diagonal.shape[1], -1, device=diagonal.device
            )
            parts.append((fit.scale / diagonal[..., None])[:, rows, columns])
        return torch.cat(parts, 1)

    def _context(self, description: Tensor, base_context: Tensor) -> Tensor:
        return self.trunk(torch.cat([squash(self.scaler(description)), base_context], 1))


def _more_draws(rng: Generator, joint: JointDensity, fitted: Whitened, truth: Tensor) -> Tensor:
    """Resample among proposals and the true latents, which keeps each draw exact (Andrieu et al. 2010)."""
    noise = heavy_noise(rng, fitted.estimator.base_noise(rng, fitted.context, PROPOSALS), TAIL_SHARE)[0]
    z = torch.cat([truth, fitted.unwhiten(noise)], 1)
    log_weights = (joint(z) - heavy_log_prob(fitted.whiten(z), TAIL_SHARE)).nan_to_num(-1e30, -1e30, -1e30)
    picks = choices(rng, log_weights.softmax(1), TARGETS)
    return z.gather(1, picks[..., None].expand(-1, -1, z.shape[2]))
