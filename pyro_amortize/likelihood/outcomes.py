"""The distribution of one value that a trial returns, given a network's outputs.

A value is one of a few atoms (a choice, a deadline, an exact zero), or comes from a mixture on the scale
u = asinh((x - origin) / unit). With the origin at a lower bound and a small unit this is a logarithm, as a
response time needs. Yet it is smooth and finite beyond the bound, so chains that start there are led back.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.configs import Config
from pyro_amortize.summaries.layers import squash

MAX_LOG_SCALE = 5.0


@dataclass(frozen=True)
class OutcomeConfig(Config):
    """What one value can be.

    Attributes:
        atoms: The values that have a probability of their own.
        rest: What any other value is: a "real" number, a "count" from zero, an "integer", or impossible.
    """

    atoms: list[float]
    rest: Literal["real", "count", "integer"] | None

    @classmethod
    def found(cls, values: Tensor, max_classes: int = 32, min_repeats: int = 5) -> "OutcomeConfig":
        """From simulated values (n,). A value that was rare suggests others that were never seen."""
        distinct, repeats = values.unique(return_counts=True)
        if len(distinct) <= max_classes and repeats.min() >= min_repeats:
            return cls(distinct.tolist(), None)
        if (distinct == distinct.round()).all():
            return cls([], "count" if distinct[0] >= 0 else "integer")
        is_special = (distinct == 0) | (distinct == distinct[0]) | (distinct == distinct[-1])
        return cls(distinct[is_special & (repeats >= min_repeats * repeats.median())].tolist(), "real")

    @property
    def classes(self) -> int:
        return len(self.atoms) + (self.rest is not None)

    def __str__(self) -> str:
        kinds = {"real": "a real number", "count": "a count", "integer": "a whole number"}
        return " or ".join(
            [*(f"{atom:g}" for atom in self.atoms), *([kinds[self.rest]] if self.rest else [])]
        )


class Outcome(nn.Module):
    """Class probabilities, and a mixture of normals in u, or of logistics rounded to whole numbers.

    The latter follows Salimans et al. (2017), https://arxiv.org/abs/1701.05517. Methods take the trial's
    parameters as they are (`raw`), and `scaled`.

    Attributes:
        origin: The origin's coefficient of each raw parameter, and its constant.
        anchor, spread: A linear regression of u on the scaled parameters, and the sd of its residuals.
        reach: The interval of u that the simulations cover, with a margin.
    """

    atoms: Tensor
    origin: Tensor
    unit: Tensor
    anchor: Tensor
    spread: Tensor
    reach: Tensor

    def __init__(self, config: OutcomeConfig, inputs: int, components: int) -> None:
        super().__init__()
        self.config = config
        self.sizes = [config.classes, *[components * bool(config.rest)] * 3]
        self.register_buffer("atoms", torch.tensor(config.atoms))
        shapes = {"origin": [inputs + 1], "unit": [], "anchor": [inputs + 1], "spread": [], "reach": [2]}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def fit(self, x: Tensor, raw: Tensor, scaled: Tensor, margin: float = 0.25) -> None:
        """Choose the scale on which a linear regression fits best: unbounded, or bounded below."""
        if not self.config.rest:
            return
        kept = self.classes(x)[:, -1] > 0
        x, raw, scaled = (
            x[kept].double(),
            *(functional.pad(p[kept], (0, 1), value=1).double() for p in (raw, scaled)),
        )
        if self.config.rest == "count":
            candidates = [(torch.zeros_like(raw[0]), 1.0)]
        else:
            level = functional.pad(x.median()[None], (raw.shape[1] - 1, 0))
            candidates = [(c, 3 * _quantile((x - raw @ c).abs(), 0.7)) for c in (level, _regression(raw, x))]
            for bound in torch.eye(raw.shape[1]).to(raw).index_fill(1, torch.tensor(-1, device=x.device), 0):
                if (gap := x - raw @ bound).min() >= 0:  # at one parameter, or at zero
                    candidates.append((bound, _quantile(gap, 0.001) / 3))
        best = math.inf
        for origin, unit in candidates:
            unit = max(unit, 1e-6 * _quantile(x.abs(), 0.9), 1e-30)
            u = ((x - raw @ origin) / unit).asinh()
            anchor = _regression(scaled, u)
            spread = (u - scaled @ anchor).square().mean().sqrt().clamp_min(1e-4)
            if (loss := float(spread.log() + (unit * u.cosh()).log().mean())) < best:
                best, self.origin[:], self.anchor[:] = loss, origin, anchor
                self.unit.fill_(unit)
                self.spread.fill_(spread)
                self.reach[:] = torch.stack([u.min(), u.max()]) + margin * (u.max() - u.min()) * u.new_tensor(
                    [-1, 1]
                )

    def classes(self, x: Tensor) -> Tensor:
        """Indicators (..., classes). Where only atoms are possible, any other value counts as the first."""
        is_atom = (x[..., None] - self.atoms).abs() <= 1e-6 * self.atoms.abs()
        if self.config.rest:
            return torch.cat([is_atom, ~is_atom.any(-1, keepdim=True)], -1).to(x.dtype)
        return torch.cat([~is_atom[..., 1:].any(-1, keepdim=True), is_atom[..., 1:]], -1).to(x.dtype)

    def is_possible(self, x: Tensor) -> Tensor:
        if not self.config.rest:
            return ((x[..., None] - self.atoms).abs() <= 1e-6 * self.atoms.abs()).any(-1)
        if self.config.rest == "real":
            return x == x
        return (x == x.round()) & (x >= (0 if self.config.rest == "count" else -math.inf))

    def is_covered(self, x: Tensor, raw: Tensor) -> Tensor:
        """Whether the simulations came anywhere near these values."""
        if not self.config.rest:
            return self.is_possible(x)
        u = self._scaled(x, raw).asinh()
        return ((self.reach[0] <= u) & (u <= self.reach[1])) | (self.classes(x)[..., -1] == 0)

    def features(self, x: Tensor, raw: Tensor, scaled: Tensor) -> Tensor:
        """What later values read of this one: (..., classes), with the residual in the last class's place."""
        classes = self.classes(x)
        if not self.config.rest:
            return classes
        residual = squash((self._scaled(x, raw).asinh() - _linear(scaled, self.anchor)) / self.spread)
        last = residual * classes[..., -1]
        return torch.cat([classes[..., :-1].expand(*last.shape, -1), last[..., None]], -1)

    def natural(self, outputs: Tensor, scaled: Tensor) -> list[Tensor]:
        """The classes' log probabilities; and the components' log weights, means and log scales, in u."""
        logits, weights, means, scales = outputs.split(self.sizes, -1)
        if not self.config.rest:
            return [logits.log_softmax(-1)]
        offsets = torch.linspace(-1, 1, means.shape[-1] + 2, dtype=means.dtype, device=means.device)[1:-1]
        means = _linear(scaled, self.anchor)[..., None] + self.spread * (means + offsets)
        log_scales = MAX_LOG_SCALE * (scales / MAX_LOG_SCALE).tanh() + self.spread.log()
        return [logits.log_softmax(-1), weights.log_softmax(-1), means, log_scales]

    def log_prob(self, x: Tensor, natural: list[Tensor], raw: Tensor) -> Tensor:
        classes = self.classes(x)
        if not self.config.rest:
            return (natural[0] * classes).sum(-1)
        log_classes, log_weights, means, log_scales = natural
        precisions = (-log_scales).exp()

        def standard(y: Tensor) -> Tensor:
            return (y.asinh()[..., None] - means) * precisions

        if self.config.rest != "real":
            below, above = (standard(self._scaled(x + half, raw)) for half in (-0.5, 0.5))
            inside = _log_sigmoid(-below) + (-(below - above).clamp_max(-1e-12).expm1()).log()
            if self.config.rest == "count":  # zero takes all that lies below it
                inside = torch.where(x[..., None] > 0, inside, 0)
            return (log_weights + _log_sigmoid(above) + inside).logsumexp(-1)
        y = self._scaled(x, raw)
        log_slope = -0.5 * y.square().log1p() - (self.unit * math.sqrt(2 * math.pi)).log()
        log_rest = (log_weights - log_scales - 0.5 * standard(y).square()).logsumexp(-1) + log_slope
        return (
            (log_classes * classes).sum(-1) + log_rest * classes[..., -1] if self.config.atoms else log_rest
        )

    def sample(self, natural: list[Tensor], raw: Tensor) -> Tensor:
        chosen = _one_hot_draw(natural[0])
        atom = (chosen[..., : len(self.atoms)] * self.atoms).sum(-1)
        if not self.config.rest:
            return atom
        component = _one_hot_draw(natural[1])
        mean, log_scale = ((part * component).sum(-1) for part in natural[2:])
        noise = torch.randn_like(mean) if self.config.rest == "real" else torch.rand_like(mean).logit(1e-7)
        x = _linear(raw, self.origin) + self.unit * (mean + log_scale.exp() * noise).sinh()
        x = x if self.config.rest == "real" else x.round()
        return torch.where(chosen[..., -1] > 0, x.clamp_min(0) if self.config.rest == "count" else x, atom)

    def _scaled(self, x: Tensor, raw: Tensor) -> Tensor:
        return (x - _linear(raw, self.origin)) / self.unit


def _linear(inputs: Tensor, coefficients: Tensor) -> Tensor:
    return inputs @ coefficients[:-1] + coefficients[-1]


def _log_sigmoid(x: Tensor) -> Tensor:
    return -functional.softplus(-x)


def _one_hot_draw(log_probs: Tensor) -> Tensor:
    """By Gumbel's trick, which vmap can batch."""
    index = (log_probs - (-torch.rand_like(log_probs).log()).log()).argmax(-1, keepdim=True)
    return (index == torch.arange(log_probs.shape[-1], device=index.device)).to(log_probs.dtype)


def _regression(inputs: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.pinv(inputs) @ targets


def _quantile(values: Tensor, level: float) -> float:
    return float(values.kthvalue(int(level * len(values)) + 1).values)
