"""Whitening by an emulator: the Laplace residual for a model whose density is missing or too dear."""

from dataclasses import dataclass

from torch import Tensor, nn

from pyro_amortize.amortizers.laplace import LaplaceAmortizer, LaplaceConfig
from pyro_amortize.amortizers.posterior import PosteriorAmortizer
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.networks.emulator import Emulator
from pyro_amortize.networks.whitening import Whitened
from pyro_amortize.samplers.laplace import GaussianFit

MAX_SIZE, MAX_FEATURES = 16, 256


@dataclass(frozen=True)
class EmulatedConfig(LaplaceConfig):
    """The sizes of an `EmulatedAmortizer`."""

    emulator_depth: int = 3

    def build(self, own: nn.Module | None) -> "EmulatedAmortizer":
        return EmulatedAmortizer(self, self.base.build(own))


class EmulatedAmortizer(LaplaceAmortizer):
    """z = loc + scale r, where loc and scale come from inverting an `Emulator` of the data's fixed features.

    The residual r is learned from the real simulations, so the emulator's errors cost precision and do not
    change the target.
    """

    stage = "residual"

    def __init__(self, config: EmulatedConfig, base: PosteriorAmortizer) -> None:
        super().__init__(config, base)
        main = config.base.main
        self.emulator = Emulator(main.size, main.features, main.width, config.emulator_depth)

    @staticmethod
    def suits(base: PosteriorAmortizer) -> bool:
        """An emulator gains where each simulation has several features to teach it for each latent."""
        main = base.config.main
        is_small = main.size <= MAX_SIZE and 2 * main.size <= main.features <= MAX_FEATURES
        return is_small and not base.local and not base.categories

    def _fit(self, joint: JointDensity, head: Whitened) -> GaussianFit:
        features = self.base.encoder.prepare(joint.data)["features"]
        return self.emulator.invert(features, head.loc, head.matrix, self.config.newton_steps)

    def _targets(self, joint: JointDensity, fitted: Whitened, z: Tensor) -> Tensor:
        return z
