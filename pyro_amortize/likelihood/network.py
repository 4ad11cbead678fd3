"""Neural likelihood estimation for one trial: q(x | theta) = prod_j q(x_j | theta, earlier values).

It is fitted by maximum likelihood to simulations (Papamakarios et al. 2019, https://arxiv.org/abs/1805.07226),
with discrete values first, as in mixed NLE (Boelts et al. 2022, https://doi.org/10.7554/eLife.77220).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Generator, Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.errors import DataError
from pyro_amortize.likelihood.outcomes import Outcome, OutcomeConfig
from pyro_amortize.program.learned import Learned, stacked
from pyro_amortize.summaries.layers import Scaler


@dataclass(frozen=True)
class LikelihoodConfig(Config):
    """The sizes of a `LikelihoodNetwork`.

    Attributes:
        parameters: The shape of each, in the order of the trial's arguments.
        logged: Those that the network reads on a log scale.
        shape: Of what a trial returns.
        outcomes: One for each of its values.
        width, depth: The hidden units in a layer, and the layers.
        components: Of each mixture.
    """

    parameters: dict[str, list[int]]
    logged: list[str]
    shape: list[int]
    outcomes: list[OutcomeConfig]
    width: int
    depth: int
    components: int


class LikelihoodNetwork(nn.Module):
    """The density is smooth in the parameters, for gradients and curvatures.

    The trunk reads the parameters alone, and the heads answer for every class of a leading discrete value.
    So for a choice and a time, trials that share their parameters share all the networks' work.

    Attributes:
        limits: The trained range of each scaled input, (2, inputs).
    """

    centre: Tensor
    factor: Tensor
    limits: Tensor

    def __init__(self, config: LikelihoodConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.names = [name for name, shape in config.parameters.items() for _ in range(math.prod(shape))]
        inputs = len(self.names)
        for name, shape in {"centre": [inputs], "factor": [inputs], "limits": [2, inputs]}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.trunk = _mlp(inputs, width, config.depth)
        self.order = sorted(range(len(config.outcomes)), key=lambda j: config.outcomes[j].rest is not None)
        outcomes = [Outcome(config.outcomes[j], inputs, config.components) for j in self.order]
        self.branches = 0 if outcomes[0].config.rest else outcomes[0].config.classes
        self.outcomes: Any = nn.ModuleList(outcomes)
        self.heads = nn.ModuleList()
        for position, outcome in enumerate(outcomes):
            earlier = sum(other.config.classes for other in outcomes[bool(self.branches) : position])
            last = _Linear(width, sum(outcome.sizes) * max(self.branches * bool(position), 1))
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.heads.append(nn.Sequential(*(_mlp(width + earlier, width, 2) if earlier else []), last))
        self.float()

    @torch.no_grad()
    def initialise(self, raw: Tensor, x: Tensor, outside: float = 2e-4, margin: float = 0.02) -> None:
        """Fit the scalings. The trained range leaves a share `outside` at each end, and adds a `margin`."""
        scaler = Scaler(raw.shape[1]).to(raw.device)
        scaler.fit(self._transformed(raw))
        self.centre[:], self.factor[:] = scaler.centre, scaler.factor
        scaled = self._scaled(raw)
        ends = scaled.sort(0).values[[int(outside * len(raw)), -1 - int(outside * len(raw))]]
        self.limits[:] = ends + margin * (ends[1] - ends[0]) * ends.new_tensor([[-1], [1]])
        for outcome, column in zip(self.outcomes, self.order, strict=True):
            outcome.fit(x[:, column], raw, scaled)

    def loss(self, rng: Generator, batch: dict[str, Tensor], progress: float) -> Tensor:
        return -self.log_prob(batch["raw"], batch["x"])

    def log_prob(self, raw: Tensor, x: Tensor) -> Tensor:
        """Of values (..., columns) given parameters (..., inputs), which broadcast."""
        return self._run(raw, x)[0]

    def sample(self, raw: Tensor) -> Tensor:
        values = self._run(raw, None)[1]
        return torch.stack([values[self.order.index(column)] for column in range(len(values))], -1)

    def is_untrained(self, raw: Tensor) -> Tensor:
        """Whether each parameter (..., inputs) lies outside the range of training."""
        scaled = self._scaled(raw)
        return ~((self.limits[0] <= scaled) & (scaled <= self.limits[1]))

    def _transformed(self, raw: Tensor) -> Tensor:
        if not self.config.logged:
            return raw
        columns = zip(self.names, raw.unbind(-1), strict=True)
        return torch.stack(
            [x.clamp_min(1e-30).log() if n in self.config.logged else x for n, x in columns], -1
        )

    def _scaled(self, raw: Tensor) -> Tensor:
        return (self._transformed(raw) - self.centre) * self.factor

    def _run(self, raw: Tensor, x: Tensor | None) -> tuple[Any, list[Tensor]]:
        """The log density of `x`, and its columns in `order`; or with no `x`, columns that are drawn."""
        scaled = self._scaled(raw)
        hidden, total, branch = self.trunk(scaled), 0, None
        values: list[Tensor] = []
        earlier: list[Tensor] = []
        for outcome, head, column in zip(self.outcomes, self.heads, self.order, strict=True):
            outputs = head(side_by_side([hidden, *earlier]))
            if branch is None:
                natural = outcome.natural(outputs, scaled)
            else:
                natural = outcome.natural(outputs.unflatten(-1, (self.branches, -1)), scaled[..., None, :])
                natural = [(part * branch[..., None]).sum(-2) for part in natural]
            values.append(outcome.sample(natural, raw) if x is None else x[..., column])
            total = total if x is None else total + outcome.log_prob(values[-1], natural, raw)
            if self.branches and branch is None:
                branch = outcome.classes(values[-1])
            elif len(values) < len(self.order):
                earlier.append(outcome.features(values[-1], raw, scaled))
        return total, values


class LearnedTrials(Learned):
    """Independent trials under a `LikelihoodNetwork`. Its batch shape is that of the parameters."""

    def __init__(self, network: LikelihoodNetwork, parameters: Mapping[str, Any]) -> None:
        config, device = network.config, network.centre.device
        given = {name: stacked(parameters[name]).to(device) for name in config.parameters}
        is_double = any(value.dtype == torch.float64 for value in given.values())
        self.network, self.dtype = network, torch.float64 if is_double else torch.get_default_dtype()
        flat = [
            _flat(given[name], shape, f"The parameter '{name}'") for name, shape in config.parameters.items()
        ]
        self.raw = side_by_side(flat)
        super().__init__(self.raw.shape[:-1], torch.Size(config.shape))

    @property
    def support(self) -> constraints.Constraint:
        if all(outcome.rest == "real" for outcome in self.network.config.outcomes):
            return constraints.independent(constraints.real, self.event_dim)
        return _Outcomes(self.network)

    def log_prob(self, value: Any) -> Tensor:
        value = stacked(value).to(self.raw.device)
        x = _flat(value, self.event_shape, "The outcome")
        if self._validate_args and not self.support.check(value).all():
            raise DataError(f"The data lie outside the learned likelihood's support, {self.support}.")
        log_prob = self.network.log_prob(self.raw, x).to(self.dtype)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        lead = (*sample_shape, *self.batch_shape)
        return self.network.sample(self.raw.expand(*lead, -1)).reshape(lead + self.event_shape).to(self.dtype)

    def beyond_training(self, value: Tensor | None) -> dict[str, Tensor]:
        network = self.network
        shapes, flags = network.config.parameters, network.is_untrained(self.raw)
        parts = flags.split([math.prod(shape) for shape in shapes.values()], -1)
        found = {f"the parameter '{name}'": part.any(-1) for name, part in zip(shapes, parts, strict=True)}
        if value is not None:
            x, pairs = (
                _flat(value, self.event_shape, "The outcome"),
                zip(network.outcomes, network.order, strict=True),
            )
            covered = [outcome.is_covered(x[..., column], self.raw)[..., None] for outcome, column in pairs]
            found["an outcome"] = ~side_by_side(covered).all(-1)
        return found


class _Outcomes(constraints.Constraint):
    """What a trial with discrete values can return."""

    is_discrete = True

    def __init__(self, network: LikelihoodNetwork) -> None:
        self.network, self.event_dim = network, len(network.config.shape)

    def check(self, value: Tensor) -> Tensor:
        network = self.network
        x, pairs = (
            _flat(value, network.config.shape, "The outcome"),
            zip(network.outcomes, network.order, strict=True),
        )
        return torch.stack([outcome.is_possible(x[..., column]) for outcome, column in pairs]).all(0)

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.network.config.outcomes))})"


def side_by_side(parts: list[Tensor]) -> Tensor:
    """Joined along the last dimension, with the others broadcast."""
    lead = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*lead, -1) for part in parts], -1) if len(parts) > 1 else parts[0]


def _flat(value: Tensor, shape: Sequence[int], what: str) -> Tensor:
    """(..., *shape) as float32 (..., values)."""
    lead = value.shape[: max(value.dim() - len(shape), 0)]
    if value.shape != (*lead, *shape):
        raise DataError(
            f"{what} has shape {tuple(value.shape)}, but one trial of the learned likelihood has "
            f"{tuple(shape)}. Stack one trial's values along the last dimension."
        )
    return value.reshape(*lead, math.prod(shape)).float()


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight.T + self.bias


def _mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    sizes = [inputs, *[width] * (depth - 1)]
    return nn.Sequential(*(layer for size in sizes for layer in (_Linear(size, width), nn.SiLU())))
