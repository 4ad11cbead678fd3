"""How typical a data set's summary is of the simulated ones."""

import math

import torch
from torch import Tensor, nn
from torch.special import log_ndtr, ndtr, ndtri

from pyro_amortize.summaries.base import require_size

_KNOTS = 33
_NEIGHBOURS = 5
_RIDGE = 0.01
_ROUNDING = 1e-6  # A few float32 steps, relative to the value.
_CHUNK = 2048
_FEWEST = 4


class OutlierScore(nn.Module):
    """A split-conformal p-value (Bates et al. 2023): p = (1 + #{held-out scores >= score}) / (n + 1).

    On typical data p is uniform, and ties only make it larger. Each feature is first mapped to a normal
    score by its own quantiles, with generalised Pareto tails beyond them (Pickands 1975), so that a
    heavy-tailed feature does not drown the rest. The score is then the largest of three surprises, each
    roughly a negative log tail probability: of the most extreme feature, of the Mahalanobis distance, and of
    the distance to the nearest simulations. Beyond all held-out scores, p falls as exp(-excess).

    Args:
        features: The length of a summary.
        reference: The most simulations in each of the halves that shape and calibrate the score.
    """

    count: Tensor  # Of the simulations in each half.
    knots: Tensor
    knot_scores: Tensor
    tail_shapes: Tensor  # Lower and upper.
    tail_scales: Tensor
    whitening: Tensor
    neighbours: Tensor
    distance_levels: Tensor
    distance_scales: Tensor
    held_out: Tensor
    held_out_scores: Tensor

    def __init__(self, features: int, reference: int) -> None:
        super().__init__()
        require_size("features", features)
        require_size("reference", reference)
        self.features, self.reference = features, reference
        shapes = {
            "knots": (features, _KNOTS),
            "knot_scores": (features, _KNOTS),
            "tail_shapes": (2, features),
            "tail_scales": (2, features),
            "whitening": (features, features),
            "neighbours": (reference, features),
            "distance_levels": (2,),
            "distance_scales": (2,),
            "held_out": (reference, features),
            "held_out_scores": (reference,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    @property
    def simulated(self) -> Tensor:
        """The held-out summaries, which played no part in shaping the score."""
        return self.held_out[: int(self.count)]

    @torch.no_grad()
    def fit(self, summaries: Tensor) -> None:
        """Shape the score on every other row, and calibrate it on the rest. Non-finite rows are left out."""
        summaries = self._read(summaries)
        summaries = summaries[summaries.isfinite().all(-1)]
        if not _FEWEST <= len(summaries) <= 2 * self.reference:
            raise ValueError(
                f"The outlier score needs {_FEWEST} to {2 * self.reference} finite summaries, "
                f"not {len(summaries)}."
            )
        count = len(summaries) // 2
        shaping, held_out = summaries[: 2 * count : 2].double(), summaries[1 : 2 * count : 2]
        self.count.fill_(count)
        self._fit_marginals(shaping)
        self._fit_distances(self._normal_scores(shaping))
        self.held_out.zero_()[:count] = held_out
        self.held_out_scores.zero_()[:count] = self._score(held_out).sort().values

    @torch.no_grad()
    def forward(self, summaries: Tensor) -> Tensor:
        """The p-value of each row of (B, features): 0 if, and only if, the row is not finite."""
        count = int(self.count)
        if not count:
            raise RuntimeError("The outlier score has not been fitted.")
        values = self._read(summaries)
        finite = values.isfinite().all(-1)
        scores = self._score(torch.where(finite[:, None], values, 0.0))
        known = self.held_out_scores[:count]
        # Rounding differs between batches, and must not break a tie.
        at_least = count - torch.searchsorted(known, scores - 1e-4 * (1 + scores.abs()))
        p = (1 + at_least).to(scores.dtype) / (count + 1) * (known[-1] - scores).clamp_max(0).exp()
        p = torch.where(finite, p.clamp_min(torch.finfo(torch.float32).tiny), 0.0)
        return p.to(torch.promote_types(summaries.dtype, torch.float32))

    def oddest(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """The feature in which each row is furthest out, and whether it is too high there."""
        normal = self._normal_scores(self._read(summaries).nan_to_num())
        feature = normal.abs().argmax(1)
        return feature, normal.gather(1, feature[:, None])[:, 0] > 0

    def _read(self, summaries: Tensor) -> Tensor:
        if summaries.dim() != 2 or summaries.shape[1] != self.features:
            raise ValueError(f"Summaries must have shape (B, {self.features}), not {tuple(summaries.shape)}.")
        return summaries.to(self.knots.dtype)

    def _fit_marginals(self, values: Tensor) -> None:
        count = len(values)
        ordered = values.T.sort().values.contiguous()
        edge = ndtri(values.new_tensor(0.5 / count))
        levels = ndtr(edge * torch.linspace(1, -1, _KNOTS).to(values))
        knots = ordered[:, (levels * count).long().clamp(0, count - 1)]
        # Tied knots share their mid-rank.
        ranks = torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)
        self.knots.copy_(knots)
        self.knot_scores.copy_(ndtri(ranks.to(values) / (2 * count)))

        sides = torch.stack([-values, values])
        near, middle, far, end = sides.quantile(values.new_tensor([0.75, 0.95, 0.99, 1.0]), dim=1)
        # The tail probabilities fall by fives, so the gaps between their quantiles grow by 5^shape.
        growth = torch.where(middle > near, (far - middle) / (middle - near), 1.0)
        shapes = (growth.log() / math.log(5)).clamp(0.01, 4.0)
        scales = shapes * ((far - middle) / (5**shapes - 1) + end - middle)
        # A tail of ties has no scale. A constant may move by rounding error, and no more.
        spread = values.std(0)
        fallback = torch.where(spread > 0, spread, 1e-3 * (1 + values[0].abs()))
        self.tail_shapes.copy_(shapes)
        self.tail_scales.copy_(torch.where(far > middle, scales, fallback).clamp(1e-30, 1e30))

    def _normal_scores(self, values: Tensor) -> Tensor:
        knots, knot_scores = self.knots.double(), self.knot_scores.double()
        columns = values.T.double().contiguous()
        upper = torch.searchsorted(knots, columns).clamp(1, _KNOTS - 1)
        left, right = knots.gather(1, upper - 1), knots.gather(1, upper)
        share = torch.where(right > left, (columns - left) / (right - left), 0.0).clamp(0, 1)
        inside = knot_scores.gather(1, upper - 1).lerp(knot_scores.gather(1, upper), share).T
        below, above = knots[:, 0] - columns.T, columns.T - knots[:, -1]
        shapes = torch.where(above > 0, self.tail_shapes[1], self.tail_shapes[0])
        scales = torch.where(above > 0, self.tail_scales[1], self.tail_scales[0])
        excess = (torch.maximum(below, above) - _ROUNDING * columns.T.abs()).clamp_min(0)
        surprise = (shapes * excess / scales).log1p() / shapes
        # In a normal tail, each nat of surprise adds 2 to z^2. The 1 keeps a constant's slope finite.
        edge = inside.abs().clamp_min(1.0)
        return inside + above.sign() * ((edge.square() + 2 * surprise).sqrt() - edge)

    def _fit_distances(self, normal: Tensor) -> None:
        count = len(normal)
        ridge = _RIDGE * torch.eye(self.features).to(normal)
        variances, axes = torch.linalg.eigh(normal.T @ normal / count + ridge)
        self.whitening.copy_(axes / variances.sqrt())
        self.neighbours.zero_()[:count] = normal
        # Leave each point out of its own distances: by Sherman and Morrison's formula, and as a neighbour.
        distances = self._distances(normal, skip=1)
        distances[:, 0] /= (1 - distances[:, 0].square() / count).clamp_min(1e-6).sqrt()
        levels = distances.quantile(0.9, dim=0)
        self.distance_levels.copy_(levels)
        self.distance_scales.copy_((10 * (distances - levels).clamp_min(0).mean(0)).clamp_min(0.05))

    def _distances(self, normal: Tensor, skip: int = 0) -> Tensor:
        neighbours = self.neighbours[: int(self.count)].double()
        wanted = min(_NEIGHBOURS, len(neighbours) - 1) + skip
        nearest = torch.cdist(normal, neighbours).topk(wanted, largest=False).values[:, skip:].mean(-1)
        return torch.stack([(normal @ self.whitening.double()).norm(dim=-1), nearest], -1)

    def _score(self, values: Tensor) -> Tensor:
        scores = []
        for chunk in values.split(_CHUNK):
            normal = self._normal_scores(chunk)
            extreme = -log_ndtr(-normal.abs().amax(-1)) - math.log(2 * self.features)
            # Each distance is given an exponential tail beyond its 90% level.
            distant = (self._distances(normal) - self.distance_levels) / self.distance_scales + math.log(10)
            scores.append(torch.maximum(extreme, distant.amax(-1)))
        return torch.cat(scores).to(self.held_out_scores.dtype)
