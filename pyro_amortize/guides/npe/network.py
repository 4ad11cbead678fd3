"""Neural posterior estimation: q(z | data) = q(discrete) q(global | discrete) prod_g q(local_g | global)."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.budget import Budget
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import DataError
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig, Conditioned
from pyro_amortize.nn.categorical import Categories, Mixed
from pyro_amortize.nn.encoder import Encoder, EncoderConfig, Inputs
from pyro_amortize.nn.estimators import Estimator, EstimatorOptions, Regime
from pyro_amortize.nn.factorised import Factorised
from pyro_amortize.nn.factors import Factor, FactorConfig, PretrainedFactor
from pyro_amortize.nn.whitening import Pushforward, Whitened
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Layout, take
from pyro_amortize.summaries.layers import Scaler

WIDTH, LOCAL_WIDTH = 96, 48
MAX_CATEGORIES = 1024


@dataclass(frozen=True)
class PosteriorConfig(AmortizerConfig):
    """The sizes of a `PosteriorAmortizer`.

    Attributes:
        shapes: Of the latent sites, less the dimension that runs over groups.
        main: The factor of the continuous global coordinates.
        local: The factor that all groups share, if there are groups.
        categorical: The number of values of each discrete coordinate, by its position in z.
    """

    encoder: EncoderConfig
    shapes: dict[str, list[int]]
    global_size: int
    main: FactorConfig
    local: FactorConfig | None = None
    categorical: dict[str, int] = field(default_factory=dict)
    categorical_width: int = WIDTH

    @classmethod
    def chosen(
        cls, encoder: Encoder, layout: Layout, example: Inputs, options: EstimatorOptions, regime: Regime
    ) -> "PosteriorConfig":
        """The default sizes for a model."""
        widths, summary = encoder.config.widths, encoder(take(example, slice(2)))[0].shape[1]
        categorical = _categorical(layout)
        size = max(layout.global_size - len(categorical), 1)
        features = widths["features"] + len(categorical) + sum(categorical.values())
        main = FactorConfig.chosen(features, summary, size, max(WIDTH, min(2 * size, 256)), options, regime)
        local = None
        if layout.local_size:
            known = widths["group_features"] + layout.global_size + encoder.tables[0].columns
            sizes = known, encoder.member_width, layout.local_size, LOCAL_WIDTH
            local = FactorConfig.chosen(*sizes, options, regime)
        elif regime.needs_accuracy and not summary and not categorical:
            main = replace(main, kind=PretrainedFactor.__name__)
        return cls(encoder.config, latent_shapes(layout), layout.global_size, main, local, categorical)

    def build(self, own: nn.Module | None) -> "PosteriorAmortizer":
        return PosteriorAmortizer(self, Encoder(self.encoder, own))


class PosteriorAmortizer(Amortizer[Conditioned]):
    """An encoder and factors, trained on pairs of latents and data from the joint distribution.

    With a flow the loss is -log q(z | data), which is least at the posterior (Papamakarios and Murray 2016,
    https://arxiv.org/abs/1605.06376; Radev et al. 2020, https://arxiv.org/abs/2003.06281).
    """

    config: PosteriorConfig

    def __init__(self, config: PosteriorConfig, encoder: Encoder) -> None:
        super().__init__()
        self.config, self.encoder = config, encoder
        self.categories = None
        if config.categorical:
            inputs = config.encoder.widths["features"] + config.main.summary
            self.categories = Categories(
                config.categorical, config.global_size, inputs, config.categorical_width
            )
        self.main = config.main.build()
        self.local: Factor | None = config.local.build() if config.local else None
        self.global_scaler = Scaler(config.global_size if config.local else 0)

    @property
    def estimators(self) -> list[Estimator]:
        return [factor.estimator for factor in (self.main, self.local) if factor is not None]

    @property
    def own_module(self) -> nn.Module | None:
        return self.encoder.own

    @torch.no_grad()
    def initialise(self, train_set: list[Inputs], budget: Budget) -> None:
        """Fit the scalings and preconditioners to the training set."""
        pairs = [
            self._main_inputs(batch["features"], batch["features"][:, :0], batch["z"]) for batch in train_set
        ]
        features = torch.cat([features.repeat_interleave(z.shape[1], 0) for features, _, z in pairs])
        self.main.initialise(features, torch.cat([z.flatten(0, 1) for *_, z in pairs]), budget.share(0.6))
        if self.local:
            tops, locals_ = zip(*(self._split(batch["z"]) for batch in train_set), strict=True)
            self.global_scaler.fit(torch.cat(tops)[:, 0])
            known = [
                self._local_inputs(batch, batch["group_features"][..., :0], top)[0]
                for batch, top in zip(train_set, tops, strict=True)
            ]
            self.local.initialise(torch.cat(known), torch.cat(locals_)[:, 0], budget)

    @torch.no_grad()
    def forward(self, joint: JointDensity, steps: int | None = None) -> Conditioned:
        layout = joint.data.layout
        self.require_layout(layout)
        inputs = self.encoder.prepare(joint.data)
        features, (summary, members) = inputs["features"], self.encoder(inputs)

        def whitened(factor: Factor, features: Tensor, summary: Tensor) -> Whitened:
            return replace(factor(features, summary, layout.dtype), steps=steps)

        def local(rows: Tensor, top: Tensor) -> Whitened:
            assert self.local is not None and members is not None
            own = {name: inputs[name][rows] for name in ("features", "group_features")}
            return whitened(self.local, *self._local_inputs(own, members[rows], top))

        q: Pushforward
        if self.categories:
            middle = features.new_zeros(len(features), 1, len(self.config.categorical))
            head = whitened(self.main, *self.categories.inputs(features, summary, middle))
            q = Mixed(self.categories, partial(whitened, self.main), features, summary, head)
        else:
            q = head = whitened(self.main, features, summary)
        if self.local:
            q = Factorised(q, local, torch.arange(len(q), device=features.device), layout)
        # Outliers are known by the data's own moments, and by what the network makes of the data.
        learned = [head.loc[:, :16], head.diagonal[:, :16].log()]
        return Conditioned(q, torch.cat([features[:, :96], *learned], 1).float())

    def loss(self, rng: Generator, batch: Inputs, progress: float) -> Tensor:
        """`batch` has the encoder's inputs, and draws of the latents as "z"."""
        (summary, members), z = self.encoder(batch), batch["z"]
        loss = self.main.loss(rng, *self._main_inputs(batch["features"], summary, z), progress)
        loss = loss.view(len(z), -1).mean(1)
        if self.categories:
            log_probs = self.categories(batch["features"], summary)
            loss = loss - self.categories.log_prob(log_probs, z[..., self.categories.discrete_at]).mean(1)
        if self.local and members is not None:
            top, locals_ = self._split(z)
            local = self.local.loss(rng, *self._local_inputs(batch, members, top), locals_, progress)
            loss = loss + local.view(len(z), -1).mean(1)
        return loss

    def require_layout(self, layout: Layout) -> None:
        require_shapes(self.config.shapes, layout)

    def describe(self) -> list[str]:
        config, lines = self.config, self.encoder.describe()
        lines.append(f"estimator: {type(self.main.estimator).__name__} over {config.global_size} values")
        if config.local:
            lines.append(f"and one more, shared by all groups, over each group's {config.local.size}")
        if config.categorical:
            lines.append(f"of which {len(config.categorical)} discrete, drawn from a categorical head")
        return lines

    def _main_inputs(self, features: Tensor, summary: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The main factor's inputs and targets. With discrete latents, each draw has inputs of its own."""
        if not self.categories:
            return features, summary, z[..., : self.config.global_size]
        discrete = z[..., self.categories.discrete_at]
        return *self.categories.inputs(features, summary, discrete), self.categories.continuous(z)

    def _split(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The first draw's global coordinates (B, 1, .), and its groups' (B groups, 1, .)."""
        assert self.local is not None
        top, rest = z[:, :1].tensor_split([self.config.global_size], 2)
        return top, rest.reshape(-1, 1, self.local.size)

    def _local_inputs(self, inputs: Inputs, members: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
        """The local factor's inputs, with one row for each data set, draw and group."""
        lead = (*top.shape[:2], members.shape[1], -1)
        parts = [
            inputs["group_features"][:, None],
            self.global_scaler(top)[:, :, None],
            inputs["features"][:, None, None, : self.encoder.tables[0].columns],
        ]
        features = torch.cat([part.expand(lead) for part in parts], -1)
        return features.flatten(0, 2), members[:, None].expand(lead).flatten(0, 2)


def latent_shapes(layout: Layout) -> dict[str, list[int]]:
    """The shapes of the latent sites, less the dimension that runs over groups."""
    return {
        name: [length for dim, length in enumerate(site.shape) if dim != layout.local.get(name)]
        for name, site in layout.latent.items()
    }


def require_shapes(shapes: dict[str, list[int]], layout: Layout) -> None:
    for name, shape in latent_shapes(layout).items():
        if shape != shapes.get(name):
            raise DataError(
                f"These arguments give the latent site '{name}' the shape {tuple(layout.sites[name].shape)}, "
                "which the guide was not built for. Train a guide on arguments of this shape."
            )


def _categorical(layout: Layout) -> dict[str, int]:
    """The discrete coordinates that one categorical head can serve. Any others are left to the estimator."""
    counts: dict[str, int] = {}
    start = 0
    for name in [] if layout.local else layout.global_sites:
        site, size = layout.latent[name], layout.sizes[name]
        lower, upper = supports.bounds(site.support)
        if site.support.is_discrete and upper is not None and size <= 10:
            found = torch.as_tensor(upper - lower).expand(site.shape).flatten().long().tolist()
            if math.prod([*counts.values(), *found]) <= MAX_CATEGORIES:
                counts |= {str(start + offset): count for offset, count in enumerate(found)}
        start += size
    return counts
