"""An ensemble: the equal mixture q(z | data) = mean_k q_k(z | data) of amortizers that were trained apart.

It is less often overconfident than its members (Hermans et al. 2022, https://arxiv.org/abs/2110.06581).
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig, Conditioned, Trained
from pyro_amortize.nn.estimators.base import LogWeight
from pyro_amortize.nn.training_range import CoverageConfig, TrainingRange
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.program.layout import Layout
from pyro_amortize.randomness import integers, permutation

OWN_FINDINGS = (
    "whitening",
    "gains",
    "efficiency",
    "missed",
    "searched",
    "keeps_modes",
    "calibration",
)  # of a member's `FitReport`


@dataclass(frozen=True)
class EnsembleConfig(AmortizerConfig):
    """The sizes of each member of an `EnsembleAmortizer`."""

    members: list[AmortizerConfig]
    coverages: list[CoverageConfig]

    def build(self, own: nn.Module | None) -> "EnsembleAmortizer":
        pairs = zip(self.members, own_modules(own, len(self.members)), strict=False)
        members = [member.build(module) for member, module in pairs]
        return EnsembleAmortizer(members, [TrainingRange(coverage) for coverage in self.coverages])


class EnsembleAmortizer(Amortizer[Conditioned]):
    """The first member says whether data are typical and in range, and the others must agree with it."""

    def __init__(self, members: Sequence[Amortizer[Conditioned]], coverages: Sequence[TrainingRange]) -> None:
        super().__init__()
        self.config = EnsembleConfig([m.config for m in members], [c.config for c in coverages])
        self.members: Any = nn.ModuleList(members)
        self.coverages: Any = nn.ModuleList(coverages)

    @property
    def own_module(self) -> nn.Module | None:
        return as_own([member.own_module for member in self.members])

    def forward(self, joint: JointDensity, steps: int | None = None) -> Conditioned:
        outputs = [member(joint, steps) for member in self.members]
        return Conditioned(Mixture([output.q for output in outputs]), outputs[0].summaries)

    def loss(self, rng: Generator, batch: dict[str, Any], progress: float) -> Tensor:
        raise NotImplementedError("The members of an ensemble are trained one by one.")

    def require_layout(self, layout: Layout) -> None:
        for member in self.members:
            member.require_layout(layout)

    def describe(self) -> list[str]:
        return [_prefix(k) + line for k, member in enumerate(self.members) for line in member.describe()]


@dataclass(frozen=True)
class Mixture(Pushforward):
    """Each draw comes from one of the `members`, which is chosen at random."""

    members: list[Pushforward]

    @property
    def has_density(self) -> bool:
        return all(member.has_density for member in self.members)

    def __len__(self) -> int:
        return len(self.members[0])

    def select(self, rows: Tensor) -> Self:
        return replace(self, members=[member.select(rows) for member in self.members])

    def defensive(self) -> Self:
        return replace(self, members=[member.defensive() for member in self.members])

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self._pooled(rng, n, lambda k, count: [self.members[k].sample(rng, count)])[0]

    def guided_sample(self, rng: Generator, tilt: LogWeight, n: int, strength: float) -> Tensor:
        return self._pooled(
            rng, n, lambda k, count: [self.members[k].guided_sample(rng, tilt, count, strength)]
        )[0]

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        """A draw's density is its own member's over that member's share of the mixture there.

        That is the mixture's density. With heavier tails, which `log_prob` does not have, it still gives
        unbiased weights, as the shares sum to one (Veach and Guibas 1995, doi.org/10.1145/218380.218498).
        """

        def draw(k: int, count: int) -> list[Tensor]:
            z, log_q = self.members[k].sample_and_log_prob(rng, count)
            return [z, log_q - self._log_probs(z).log_softmax(0)[k] - math.log(len(self.members))]

        z, log_q = self._pooled(rng, n, draw)
        return z, log_q

    def log_prob(self, z: Tensor) -> Tensor:
        return self._log_probs(z).logsumexp(0) - math.log(len(self.members))

    def transport(self, noise: Tensor) -> Tensor:
        """The member is chosen by late digits of the noise, which are all but independent of the draw."""
        chosen = (1024 * noise[..., :1]).floor().long() % len(self.members)
        z = torch.stack([member.transport(noise) for member in self.members])
        return z.take_along_dim(chosen[None], 0)[0]

    def disagreement(self, rng: Generator, n: int = 512, trimmed: int = 4) -> Tensor:
        """The largest Wasserstein distance between two members' marginals, in their typical sd: (B,)."""
        z = torch.stack(
            [member.sample(rng, n).sort(1).values[:, trimmed:-trimmed] for member in self.members]
        )
        gaps = torch.stack([(z - one).abs().mean(2).amax(0) for one in z]).amax(0)
        return torch.where(gaps == 0, 0, gaps / z.var(2).mean(0).sqrt()).nan_to_num(math.inf).amax(1)

    def _log_probs(self, z: Tensor) -> Tensor:
        return torch.stack([member.log_prob(z).nan_to_num(-1e30) for member in self.members])

    def _pooled(self, rng: Generator, n: int, draw: Callable[[int, int], list[Tensor]]) -> list[Tensor]:
        """`draw(member, count)` gives tensors whose second dimension runs over the draws."""
        counts = integers(rng, len(self.members), (n,)).bincount().tolist()
        parts, order = [draw(k, count) for k, count in enumerate(counts) if count], permutation(rng, n)
        return [torch.cat(tensors, 1)[:, order] for tensors in zip(*parts, strict=True)]


def joined(members: Sequence[Trained[Any]]) -> Trained[EnsembleAmortizer]:
    """The ensemble of these members, which shares their weights."""
    first = members[0]
    findings = [{name: getattr(member.report, name) for name in OWN_FINDINGS} for member in members]
    return replace(
        first,
        amortizer=EnsembleAmortizer([m.amortizer for m in members], [m.coverage for m in members]),
        coverage=copy.deepcopy(first.coverage),
        report=replace(
            first.report, members=findings, keeps_modes=all(m.report.keeps_modes for m in members)
        ),
        history=[replace(r, stage=_prefix(k) + r.stage) for k, m in enumerate(members) for r in m.history],
    )


def separated(ensemble: Trained[EnsembleAmortizer]) -> list[Trained[Any]]:
    """The inverse of `joined`."""
    members, amortizer = [], ensemble.amortizer
    for k, findings in enumerate(ensemble.report.members):
        history = [r for r in ensemble.history if r.stage.startswith(_prefix(k))]
        member = replace(
            ensemble,
            amortizer=amortizer.members[k],
            coverage=copy.deepcopy(amortizer.coverages[k]),
            report=replace(ensemble.report, members=[], **findings),
            history=[replace(r, stage=r.stage.removeprefix(_prefix(k))) for r in history],
        )
        member.coverage.truncate(ensemble.coverage.truncation)
        members.append(member)
    return members


def as_own(modules: Sequence[Any]) -> nn.Module | None:
    """The members' own summary modules as one, with None for a member that has none."""
    return nn.ModuleList(modules) if any(module is not None for module in modules) else None


def own_modules(own: Any, count: int) -> list[nn.Module | None]:
    """The inverse of `as_own`."""
    return [None] * count if own is None else list(own)


def _prefix(index: int) -> str:
    return f"member {index + 1}: "
