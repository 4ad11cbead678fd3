"""The conditional densities that a guide is a product of."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.estimators import Estimator, EstimatorOptions
from pyro_amortize.estimators.base import standard_normal_log_prob
from pyro_amortize.guides.frames import LARGEST_RESIDUAL, Frame, student_log_prob
from pyro_amortize.guides.screening import ScreenedSkip, needs_screening
from pyro_amortize.guides.skip import MOST_FULL, LinearSkip
from pyro_amortize.guides.staging import HEAD_DEGREES, FrameObjective, GatedMLP, StudentT
from pyro_amortize.refinement import GaussianFit
from pyro_amortize.summaries.scaling import Scaler, squash
from pyro_amortize.summaries.vectors import ResidualMLP

MOST_CORRELATIONS = 12  # coordinates up to which a corrector is told the fit's correlations


class Conditional(nn.Module):
    """q(z | features, summary): a head predicts a location and a triangular scale, an estimator the rest.

    If `staged`, there is no summary, the trunk and the head are trained first through `frame_objective`, and
    the estimator has a reader of its own.
    """

    def __init__(
        self,
        features: int,
        summary: int,
        size: int,
        width: int,
        options: EstimatorOptions,
        budget: int | None,
        staged: bool = False,
    ) -> None:
        super().__init__()
        self.size, self.budget = size, budget
        self.is_full = 1 < size <= MOST_FULL
        self.skip = (ScreenedSkip if needs_screening(features, budget) else LinearSkip)(features, size)
        inputs = self.skip.num_inputs + summary + 1
        self.trunk = GatedMLP(inputs, width, 2) if staged else ResidualMLP(inputs, width, width, 2)
        self.reader = ResidualMLP(self.skip.num_inputs + 2 * size, width, width, 1) if staged else None
        self.head = nn.Linear(width, 2 * size + self.is_full * size * (size - 1) // 2, dtype=torch.float32)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.estimator = options.build(size, width, budget)
        self.estimator.recipe = self.estimator.recipe.within(budget)

    def frame_objective(self) -> FrameObjective:
        return FrameObjective(self._locate, [self.trunk, self.head], StudentT(self.size, self.budget))

    def forward(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Frame:
        frame = self._locate(features, summary, dtype)
        if self.reader is None:
            return frame
        anchor, unit = self.skip(features)
        moved = torch.cat([(frame.loc - anchor) / unit, (frame.diagonal / unit).log()], 1)
        return replace(
            frame, context=self.reader(torch.cat([self.skip.inputs(features, anchor), squash(moved)], 1))
        )

    def _locate(self, features: Tensor, summary: Tensor, dtype: torch.dtype) -> Frame:
        anchor, unit = (part.to(dtype) for part in self.skip(features))
        inputs = torch.cat([self.skip.inputs(features, anchor), summary], 1)
        context = self.trunk(functional.pad(inputs, (0, 1)))
        output = self.head(context).to(dtype)
        shift, log_diagonal, below = output.tensor_split([self.size, 2 * self.size], 1)
        diagonal = (10 * (log_diagonal / 10).tanh()).exp()
        if not self.is_full:
            return Frame(anchor + unit * shift, unit * diagonal, context, self.estimator)
        basis = unit[..., None] * self.skip.correlation.to(dtype)
        rows, columns = torch.tril_indices(self.size, self.size, -1, device=output.device)
        lower = torch.eye(self.size, dtype=dtype, device=output.device).repeat(len(output), 1, 1)
        lower[:, rows, columns] = below / math.sqrt(self.size)
        loc = anchor + (basis @ shift[..., None])[..., 0]
        return Frame(loc, basis @ (diagonal[..., None] * lower), context, self.estimator)

    def loss(self, features: Tensor, summary: Tensor, z: Tensor, progress: float) -> Tensor:
        """The head's Student-t loss, plus the estimator's on the residual, which the head does not chase."""
        frame = self(features, summary, z.dtype)
        residual = frame.whiten(z)
        head = frame.log_det[:, 0]
        if self.reader is None:
            # The estimator's loss pays for the frame's volume too, or validation would favour wide frames.
            head = head + head.detach() - student_log_prob(residual, HEAD_DEGREES).mean(1)
        return head.float() + residual_loss(self.estimator, residual.detach(), frame.context, progress)


class Corrector(nn.Module):
    """q(z | a Gaussian fitted to the density's gradients): an estimator of what the Gaussian misses."""

    def __init__(self, size: int, context: int, options: EstimatorOptions) -> None:
        super().__init__()
        self.has_correlations = size <= MOST_CORRELATIONS
        self.scaler = Scaler(5 * size + self.has_correlations * size * (size - 1) // 2)
        self.trunk = ResidualMLP(len(self.scaler.centre) + context, context, context, 1)
        self.estimator = options.build(size, context, None)

    def describe(self, fit: GaussianFit) -> Tensor:
        """The fit as unscaled features."""
        diagonal = fit.scale.diagonal(dim1=1, dim2=2)
        parts = [fit.asymmetry, fit.loc, diagonal.log()]
        if self.has_correlations:
            rows, columns = torch.tril_indices(
                diagonal.shape[1], diagonal.shape[1], -1, device=diagonal.device
            )
            parts.append((fit.scale / diagonal[..., None])[:, rows, columns])
        return torch.cat(parts, 1)

    def context(self, description: Tensor, base_context: Tensor) -> Tensor:
        return self.trunk(torch.cat([squash(self.scaler(description)), base_context], 1))

    def frame(self, fit: GaussianFit, base_context: Tensor) -> Frame:
        scale = fit.scale[:, 0] if fit.loc.shape[1] == 1 else fit.scale
        return Frame(fit.loc, scale, self.context(self.describe(fit), base_context), self.estimator)

    def forward(self, batch: dict[str, Tensor], progress: float) -> Tensor:
        context = self.context(batch["description"], batch["context"])
        return residual_loss(self.estimator, batch["residual"], context, progress)


class Categories(nn.Module):
    """q(k | data) for small discrete latents, as one categorical over all their joint values.

    In free coordinates a value k of K is the k-th of K equal slices of a standard normal, so q is that normal
    with each slice reweighted, and its density is exact.
    """

    counts: Tensor

    def __init__(self, counts: list[int], inputs: int, width: int) -> None:
        super().__init__()
        self.total = math.prod(counts)
        self.register_buffer("counts", torch.tensor(counts))
        self.logits = ResidualMLP(inputs, self.total, width, 2)

    def forward(self, features: Tensor, summary: Tensor) -> Tensor:
        return self.logits(torch.cat([squash(features), summary], 1)).log_softmax(1)

    def sample(self, log_probs: Tensor, n: int, floor: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Free coordinates and their log density, with a share `floor` spread over all values."""
        log_probs = ((1 - floor) * log_probs.exp() + floor / self.total).log()
        joint = torch.multinomial(log_probs.exp().nan_to_num(1), n, replacement=True)
        values = joint[..., None] // self._strides % self.counts
        within = 0.001 + 0.998 * torch.rand(values.shape, dtype=torch.float64, device=values.device)
        z = torch.special.ndtri((values + within) / self.counts).to(dtype)
        return z, self.log_prob(log_probs, z)

    def log_prob(self, log_probs: Tensor, z: Tensor) -> Tensor:
        joint = (self._values(z) * self._strides).sum(-1)
        return log_probs.gather(1, joint) + math.log(self.total) + standard_normal_log_prob(z).float()

    def features(self, z: Tensor) -> Tensor:
        """What the continuous latents are told of the discrete ones: each one's size and its indicator."""
        values = self._values(z)
        hot = [functional.one_hot(values[..., i], count) for i, count in enumerate(self.counts.tolist())]
        return torch.cat([2 * values / self.counts - 1, *hot], -1).double()

    @property
    def _strides(self) -> Tensor:
        return self.counts.cumprod(0) // self.counts

    def _values(self, z: Tensor) -> Tensor:
        return (torch.special.ndtr(z.double()) * self.counts).long().minimum(self.counts - 1)


def residual_loss(estimator: Estimator, residual: Tensor, context: Tensor, progress: float) -> Tensor:
    copies = max(1, estimator.recipe.draws // residual.shape[1])
    residual = residual.clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL).repeat(1, copies, 1)
    return estimator.loss(residual, context, progress)
