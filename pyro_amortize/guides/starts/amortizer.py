"""Where a large model's chains start, and the normal that they have tuned by the end of their warm-up."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig, Conditioned, require_sizes
from pyro_amortize.guides.data_moments import moments, present_values
from pyro_amortize.nn.estimators.base import standard_normal_log_prob
from pyro_amortize.nn.whitening import Pushforward
from pyro_amortize.program.layout import Datasets, Layout
from pyro_amortize.randomness import generator, normal_like
from pyro_amortize.samplers.adaptation import Chains, adapt_step_size
from pyro_amortize.samplers.centring import from_original, log_jacobian, to_non_centred
from pyro_amortize.samplers.guided_chains import ChainStarts
from pyro_amortize.samplers.kernels import HMC
from pyro_amortize.samplers.target import Target
from pyro_amortize.samplers.warmup import WARMUP_STEPS, warm_up

MAX_HYPER_VALUES = 16  # of one site


@dataclass(frozen=True)
class StartsConfig(AmortizerConfig):
    """The number of values of each latent site, or 0 for one of the field, which may have any number."""

    sizes: dict[str, int]

    @classmethod
    def chosen(cls, layouts: list[Layout]) -> Self:
        """Hyperparameters are the small sites that lie in no plate."""
        first = layouts[0]

        def is_hyper(name: str) -> bool:
            is_fixed = all(layout.sizes[name] == first.sizes[name] for layout in layouts)
            return is_fixed and first.sizes[name] <= MAX_HYPER_VALUES and not any(first.sites[name].plates)

        return cls({name: first.sizes[name] * is_hyper(name) for name in first.latent})

    def build(self, own: nn.Module | None) -> "StartsAmortizer":
        return StartsAmortizer(self)


class StartsAmortizer(Amortizer[Conditioned]):
    """The mean and sd in one posterior of each hyperparameter, and of each other site as a whole.

    It has no network. From there chains reach a like posterior in a twentieth of their work, which is all
    that a network could save.
    """

    config: StartsConfig
    loc: Tensor
    sd: Tensor

    def __init__(self, config: StartsConfig) -> None:
        super().__init__()
        self.config, self._counts = config, [max(size, 1) for size in config.sizes.values()]
        for name in ("loc", "sd"):
            self.register_buffer(name, torch.zeros(sum(self._counts), dtype=torch.float64))

    def fit(self, joint: JointDensity, draws: Tensor) -> None:
        """On the draws (1, n, d) for one data set."""
        by_site = joint.data.layout.unpack(to_non_centred(joint.geometry.centring, draws))
        columns = [
            by_site[name].reshape(-1, n) for name, n in zip(self.config.sizes, self._counts, strict=True)
        ]
        self.loc.copy_(torch.cat([values.mean(0) for values in columns]).nan_to_num(0, 0, 0))
        self.sd.copy_(torch.cat([values.std(0) for values in columns]).nan_to_num(1, 1, 1))

    def forward(self, joint: JointDensity, steps: int | None = None) -> Conditioned:
        layout, sizes = joint.data.layout, self.config.sizes
        self.require_layout(layout)

        def laid_out(parts: Iterable[Tensor]) -> Tensor:
            shapes = layout.unconstrained_shapes
            by_site = {
                name: part.to(layout.dtype).expand(layout.sizes[name]).reshape(1, 1, *shapes[name])
                for name, part in zip(sizes, parts, strict=True)
            }
            return layout.pack(by_site)[0, 0]

        is_hyper = laid_out(self.loc.new_tensor(list(sizes.values()))) > 0
        loc, sd = (laid_out(x.split(self._counts)) for x in (self.loc, self.sd))
        probed = joint if isinstance(joint, ProbedDensity) else ProbedDensity(joint.program, joint.data)
        return Conditioned(WarmedUp(probed, ChainStarts(loc, sd, is_hyper)), summarise(joint.data))

    def loss(self, rng: Generator, batch: dict[str, Any], progress: float) -> Tensor:
        raise NotImplementedError("The starts are moments, which need no optimiser.")

    def require_layout(self, layout: Layout) -> None:
        require_sizes({name: size for name, size in self.config.sizes.items() if size}, layout)

    def describe(self) -> list[str]:
        hyper = ", ".join(name for name, size in self.config.sizes.items() if size)
        lines = ["none, since weights cannot correct a network on so many latents: the guide starts chains"]
        return lines + [f"for data whose posterior of {hyper} is near the one it knows"] * bool(hyper)


@dataclass(frozen=True)
class WarmedUp(Pushforward):
    """A normal in the coordinates of chains from these starts, with their mean and their metric.

    The chains run when it is first drawn from, on a seed of their own, so it is a fixed density.
    """

    joint: JointDensity
    starts: ChainStarts

    @property
    def has_density(self) -> bool:
        return True

    @property
    def chain_starts(self) -> ChainStarts:
        return self.starts

    def __len__(self) -> int:
        return len(self.joint)

    def select(self, rows: Tensor) -> Self:
        other = replace(self, joint=self.joint.select(rows))
        if "_normal" in vars(self):
            chains, mean = self._normal
            vars(other)["_normal"] = chains.select(rows), mean[rows]
        return other

    def defensive(self) -> Self:
        """No tail would make its weights usable."""
        return self

    def sample(self, rng: Generator, n: int) -> Tensor:
        return self.transport(normal_like(rng, self.starts.loc.expand(len(self), n, -1)))

    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        return (z := self.sample(rng, n)), self.log_prob(z)

    @torch.no_grad()
    def transport(self, noise: Tensor) -> Tensor:
        chains, mean = self._normal
        return chains.original(mean + chains.metric.unwhiten(noise.to(mean)))

    @torch.no_grad()
    def log_prob(self, z: Tensor) -> Tensor:
        chains, mean = self._normal
        log_det = -chains.metric.log_volume[:, None]
        if centring := chains.target.geometry.centring:
            log_det = log_det + log_jacobian(centring, z, chains.coordinates)
            z = from_original(centring, z, chains.coordinates)
        return standard_normal_log_prob(chains.metric.whiten(z - mean)) + log_det

    @cached_property
    @torch.no_grad()
    def _normal(self) -> tuple[Chains, Tensor]:
        """No search follows here, so data that are unlike the guide's get a whole warm-up."""
        chains = self.starts.warmed(HMC(), Target.of(generator(0, self.starts.loc.device), self.joint))
        if not self.starts.are_near(chains).all():
            chains = warm_up(chains, WARMUP_STEPS)[0]
        chains, window = adapt_step_size(chains, WARMUP_STEPS // 2)
        return chains, torch.cat([state.z for state in window], 1).mean(1, keepdim=True)


def summarise(data: Datasets) -> Tensor:
    """Outliers are known by the moments of each observed site."""
    parts = [moments(values) for values in present_values(data)]
    return torch.cat(parts, 1).float().nan_to_num(0) if parts else torch.zeros(len(data), 0)
