"""What a composed guide learns: one group's likelihood of the global sites, and its local sites."""

from dataclasses import dataclass

from torch import Generator, Tensor, nn

from pyro_amortize.density.joint import JointDensity
from pyro_amortize.errors import DataError
from pyro_amortize.guides.amortizer import Amortizer, AmortizerConfig
from pyro_amortize.guides.compose.likelihood import Batch, Likelihood
from pyro_amortize.guides.compose.pooled import Pooled
from pyro_amortize.guides.compose.sampling import raw_approximation
from pyro_amortize.nn.estimators import FlowOptions, Regime
from pyro_amortize.nn.factors import FactorConfig
from pyro_amortize.nn.tables import Table
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.summaries.layers import Scaler

LOCAL_WIDTH = 32


@dataclass(frozen=True)
class CompositionalConfig(AmortizerConfig):
    """The sizes of a `CompositionalAmortizer`.

    Attributes:
        table: A group's covariates and data, which give so many `columns`.
        rank: The number of a group's learned statistics.
        local: The factor of a group's own latents, if it has any.
    """

    table: Table
    columns: int
    global_size: int
    width: int
    blocks: int
    rank: int
    local: FactorConfig | None

    @classmethod
    def chosen(
        cls, table: Table, columns: int, layout: Layout, width: int, blocks: int
    ) -> "CompositionalConfig":
        size, local = layout.global_size, None
        if layout.local_size:  # a flow, for its speed
            flow = FlowOptions(spline_layers=1 if layout.local_size == 1 else None, width=LOCAL_WIDTH)
            local = FactorConfig.chosen(columns + size, 0, layout.local_size, LOCAL_WIDTH, flow, Regime())
        return cls(table, columns, size, width, blocks, max(32, 4 * size), local)

    def build(self, own: nn.Module | None) -> "CompositionalAmortizer":
        return CompositionalAmortizer(self)


class CompositionalAmortizer(Amortizer[Pooled]):
    """p(global | data) ~ p(global) prod_g p(group_g | global), and q(local_g | group_g, global).

    The groups' scores are summed (Geffner et al. 2023, https://arxiv.org/abs/2209.14249), with no noise.
    """

    config: CompositionalConfig

    def __init__(self, config: CompositionalConfig) -> None:
        super().__init__()
        self.config, self.columns = config, Scaler(config.columns)
        self.likelihood = Likelihood(
            config.columns, config.global_size, config.width, config.blocks, config.rank
        )
        self.local = config.local.build() if config.local else None

    def forward(self, joint: JointDensity, steps: int | None = None, target: Program | None = None) -> Pooled:
        """`target` is another model, whose prior takes the place of that of `joint`."""
        self.require_layout(joint.data.layout)
        parts = self.config.table, self.columns, self.likelihood, self.local
        return Pooled(*parts, joint.program, joint.data, target or joint.program)

    def approximation(self, joint: JointDensity) -> Approximation:
        """It is not recentred, and has no density."""
        return raw_approximation(self(joint))

    def loss(self, rng: Generator, batch: Batch, progress: float) -> Tensor:
        """Of the local factor, for one group in each row. The likelihood is trained on its own."""
        assert self.local is not None
        return self.local.loss(
            rng, batch["known"], batch["known"][:, :0].float(), batch["local"][:, None], progress
        )

    def require_layout(self, layout: Layout) -> None:
        if (layout.global_size, layout.local_size) != (
            self.config.global_size,
            self.local.size if self.local else 0,
        ):
            raise DataError(
                "These arguments give the latent sites other shapes than the guide was built for. Only the "
                f"size of '{self.config.table.axis}' may change."
            )

    def describe(self) -> list[str]:
        lines = [
            f"a group's score in {self.config.global_size} global values, from {self.config.columns} columns"
        ]
        if self.local:
            lines.append(f"a flow over each group's {self.local.size} local values, given the global ones")
        return lines
