"""A trained network applied to a batch of data sets: draws and densities in free coordinates."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyro_amortize.guides.frames import TAIL_SHARE, Frame
from pyro_amortize.guides.network import Network
from pyro_amortize.program.layout import Datasets, take
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import GaussianFit, Proposal, fit_gaussian
from pyro_amortize.refinement.gaussian import group_gradients

FIT_STEPS, LOCAL_FIT_STEPS = 3, 2
LOCAL_CHUNK = 2**15  # groups, over all draws and data sets, that the local factor sees at once

Draw = Callable[[Frame, int, float], tuple[Tensor, Tensor]]


class Conditioned:
    """q(z | data). `rows` picks data sets. Without `correct`, any gradient whitening is left out."""

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        program: Program,
        data: Datasets,
        steps: int | None = None,
        correct: bool = True,
    ) -> None:
        network.require_layout(data.layout)
        self.network, self.program, self.data, self.steps = network, program, data, steps
        self.corrector = network.corrector if correct else None
        self.dtype = data.layout.dtype
        self.inputs = network.encoder.prepare(data)
        self.summary, self.members = network.encoder(self.inputs)
        self.all_rows = torch.arange(len(data), device=self.summary.device)
        features = self.inputs["features"]
        if network.categories:
            self.log_probs = network.categories(features, self.summary)
            typical = features.new_zeros(len(data), 1, len(network.discrete_at))
            self.head = network.main(*network.given_discrete(features, self.summary, typical), self.dtype)
        else:
            self.head = network.main(features, self.summary, self.dtype)
        self.frame = self.head
        if self.corrector and not network.local:
            self.frame = self.corrector.frame(self.fit_globally(), self.head.context)

    @property
    def has_density(self) -> bool:
        return self.frame.estimator.has_density

    def proposal(self) -> Proposal:
        return Proposal(self.draw, partial(self.draw_weighted, heavy=True) if self.has_density else None)

    def draw(self, rows: Tensor, n: int) -> Tensor:
        """The guide's own draws (rows, n, size)."""

        def draw(frame: Frame, count: int, tail_share: float) -> tuple[Tensor, Tensor]:
            z = frame.sample(count, self.steps)
            return z, z.new_zeros(z.shape[:2])

        return self._draw(rows, n, draw, 0.0)[0]

    def draw_weighted(self, rows: Tensor, n: int, heavy: bool = False) -> tuple[Tensor, Tensor]:
        """Draws with their log density; `heavy` mixes in heavy tails, for importance sampling."""
        return self._draw(
            rows, n, lambda f, count, share: f.weighted(count, self.steps, share), TAIL_SHARE * heavy
        )

    @torch.no_grad()
    def _draw(self, rows: Tensor, n: int, draw: Draw, tail_share: float) -> tuple[Tensor, Tensor]:
        network = self.network
        if network.categories:
            discrete, log_q = network.categories.sample(self.log_probs[rows], n, tail_share / 10, self.dtype)
            z = discrete.new_empty(len(rows), n, network.blueprint.global_size)
            z[..., network.discrete_at] = discrete
            if network.continuous_at:
                continuous, log_rest = draw(self._given_discrete(rows, discrete), 1, tail_share)
                z[..., network.continuous_at] = continuous.view(len(rows), n, -1)
                log_q = log_q + log_rest.view(len(rows), n)
            return z, log_q
        top, log_q = draw(self.frame[rows], n, tail_share)
        if not network.local:
            return top, log_q
        num_groups = self.data.layout.num_groups
        z = torch.cat([top, top.new_empty(len(rows), n, num_groups * network.blueprint.local_size)], -1)
        for some, part in self.blocks(len(rows), n):
            # The groups share one budget of heavy tails, or their product would waste every draw.
            local, log_local = draw(self.local_frame(rows[some], top[some, part]), 1, tail_share / num_groups)
            lead = top[some, part].shape[:2]
            z[some, part, top.shape[2] :] = local.reshape(*lead, -1)
            log_q[some, part] += log_local.view(*lead, -1).sum(-1)
        return z, log_q

    def log_prob(self, rows: Tensor, z: Tensor) -> Tensor:
        """The log density (rows, n) of `draw`."""
        network = self.network
        if network.categories:
            discrete = z[..., network.discrete_at]
            log_q = network.categories.log_prob(self.log_probs[rows], discrete)
            if not network.continuous_at:
                return log_q
            continuous = z[..., network.continuous_at].flatten(0, 1)[:, None]
            return log_q + self._given_discrete(rows, discrete).log_prob(continuous, self.steps).view_as(
                log_q
            )
        log_q = self.frame[rows].log_prob(z[..., : network.blueprint.global_size], self.steps)
        for some, part in self.blocks(*z.shape[:2]) if network.local else ():
            block = z[some, part]
            log_local = self.local_frame(rows[some], block).log_prob(network.local_part(block), self.steps)
            log_q[some, part] += log_local.view(*block.shape[:2], -1).sum(-1)
        return log_q

    def outlier_features(self) -> Tensor:
        """The data's own moments, and what the network makes of the data."""
        learned = [self.head.loc[:, :16], self.head.diagonal[:, :16].log()]
        return torch.cat([self.inputs["features"][:, :96], *learned], 1).float()

    def fit_globally(self) -> GaussianFit:
        """A Gaussian fitted to each posterior's gradients, from the head's guess."""
        return fit_gaussian(
            partial(self._with_gradient, self.data), self.head.loc, self.head.matrix, FIT_STEPS
        )

    def local_head(self, rows: Tensor, z: Tensor) -> Frame:
        """The local factor for each data set, draw and group, given the global part of `z`."""
        assert self.network.local is not None and self.members is not None
        inputs = take({name: self.inputs[name] for name in ("features", "group_features")}, rows)
        return self.network.local(*self.network.local_inputs(inputs, self.members[rows], z), self.dtype)

    def local_frame(self, rows: Tensor, z: Tensor) -> Frame:
        head = self.local_head(rows, z)
        return self.corrector.frame(self.fit_locally(rows, z, head), head.context) if self.corrector else head

    def fit_locally(self, rows: Tensor, z: Tensor, head: Frame) -> GaussianFit:
        """A Gaussian for each group."""
        top, data = z[..., : self.network.blueprint.global_size].detach(), self.data[rows]

        def evaluate(points: Tensor) -> tuple[None, Tensor]:
            return None, group_gradients(lambda z: self._with_gradient(data, z)[1], top, points)

        return fit_gaussian(evaluate, head.loc.detach(), head.matrix.detach(), LOCAL_FIT_STEPS)

    def _with_gradient(self, data: Datasets, z: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            log_joint = self.program.log_joint(data, z)
            (gradient,) = torch.autograd.grad(log_joint.sum(), z)
        return log_joint.detach().to(z.dtype), gradient

    def _given_discrete(self, rows: Tensor, discrete: Tensor) -> Frame:
        inputs = self.network.given_discrete(self.inputs["features"][rows], self.summary[rows], discrete)
        return self.network.main(*inputs, self.dtype)

    def blocks(self, count: int, n: int) -> list[tuple[slice, slice]]:
        pairs = max(1, LOCAL_CHUNK // self.data.layout.num_groups)
        draws, rows = min(n, pairs), max(1, pairs // n)
        return [
            (slice(r, r + rows), slice(d, d + draws))
            for r in range(0, count, rows)
            for d in range(0, n, draws)
        ]
