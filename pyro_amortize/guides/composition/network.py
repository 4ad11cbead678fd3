"""What a composed guide learns: one group's likelihood of the global sites, and its local sites."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.estimators import FlowOptions
from pyro_amortize.guides.factors import Conditional
from pyro_amortize.guides.frames import Frame
from pyro_amortize.summaries.scaling import Scaler, squash

Batch = dict[str, Tensor]

LOCAL_WIDTH = 32
LARGEST_PLAIN = 6.0  # scaled values enter the likelihood directly up to here
MOST_PLAIN, MOST_CROSSED = 8, 5  # columns that enter with their squares, and with all their products
RANK = 32


@dataclass(frozen=True)
class Sizes:
    columns: int
    global_size: int
    local_size: int
    width: int
    blocks: int


class _Gated(nn.Module):
    """A residual MLP whose blocks multiply, since log likelihoods are mostly products and squares."""

    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.inner = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(blocks))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            hidden = hidden + outer(functional.glu(inner(hidden)))
        return hidden


class Likelihood(nn.Module):
    """log p(group | theta) = phi(group) . psi(theta), up to a term that is free of theta.

    A group's score is the gradient of this in theta. So the sum of the scores of any number of groups is
    (sum of phi) . grad psi: one pass over the data, and no surplus priors to take out afterwards.
    """

    reach: Tensor  # the least and greatest theta of training
    step: Tensor  # of the central differences

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        size, self.plain = sizes.global_size, min(sizes.columns, MOST_PLAIN)
        learned = max(RANK, 4 * size)
        columns = range(self.plain)
        pairs = [(i, j) for i in columns for j in columns if i == j or i < j < sizes.columns <= MOST_CROSSED]
        self.left, self.right = ([pair[side] for pair in pairs] for side in (0, 1))
        rank = 1 + self.plain + len(pairs) + learned
        self.data = nn.Sequential(
            _Gated(sizes.columns, sizes.width, sizes.blocks), nn.Linear(sizes.width, learned)
        )
        self.trunk = _Gated(size, sizes.width, sizes.blocks)
        self.natural = nn.Linear(sizes.width + 2 * size, rank)
        self.log_gain = nn.Linear(size, rank, bias=False)
        self.log_variance = nn.Sequential(nn.Linear(size, 32), nn.SiLU(), nn.Linear(32, size))
        for parameter in (self.natural.weight, self.natural.bias, self.log_gain.weight):
            nn.init.zeros_(parameter)
        self.float()
        self.scaler = Scaler(size)
        self.register_buffer("reach", torch.zeros(2, size, dtype=torch.float64))
        self.register_buffer("step", torch.ones(size, dtype=torch.float64))

    def phi(self, scaled: Tensor) -> Tensor:
        plain = scaled[..., : self.plain].clamp(-LARGEST_PLAIN, LARGEST_PLAIN).float()
        products = plain[..., self.left] * plain[..., self.right]
        return torch.cat(
            [torch.ones_like(plain[..., :1]), plain, products / 2, self.data(squash(scaled))], -1
        )

    def psi(self, theta: Tensor) -> Tensor:
        """It is flat beyond the reach of training, where the prior alone then pulls back."""
        basis, gain = self._basis(theta)
        return self.natural(basis) * gain

    def normaliser_equations(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """X'X and X'y of the least squares by which `shift_normaliser` brings the mean score to zero.

        The first entry of phi is 1, so that of psi is the log normaliser, and it is linear in its weights.
        """
        theta = batch["theta"]
        weight = (-self._log_variance(theta) / 2).exp()[..., None]
        basis, gain = self._basis(self.stencil(theta))
        design = (
            (weight * self.slopes(functional.pad(basis, (0, 1), value=1.0) * gain[..., :1]))
            .flatten(0, 1)
            .double()
        )
        mean = weight * self.slopes(self.natural(basis) * gain) @ self.phi(batch["scaled"]).mean(1)[..., None]
        return design.T @ design, design.T @ mean.flatten().double()

    def shift_normaliser(self, gram: Tensor, moment: Tensor) -> None:
        ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram)).to(gram)
        shift = torch.linalg.solve(gram + ridge, moment).float().nan_to_num(0.0, 0.0, 0.0)
        self.natural.weight[0] -= shift[:-1]
        self.natural.bias[0] -= shift[-1]

    def _basis(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        scaled = self.scaler(theta.double().clamp(*self.reach)).to(self.natural.weight.dtype)
        plain, soft = scaled.clamp(-LARGEST_PLAIN, LARGEST_PLAIN), 2 * (scaled / 2).asinh()
        return torch.cat([self.trunk(soft), plain, plain.square() / 2], -1), self.log_gain(plain).exp() / 4

    def _log_variance(self, theta: Tensor) -> Tensor:
        """Of the score. It is learned on the side, so that each theta counts in its own units."""
        return 3 * self.log_variance(squash(self.scaler(theta)))

    def stencil(self, theta: Tensor) -> Tensor:
        """(n, 2d, d): a step up each axis, then a step down."""
        steps = self.step.diag_embed().to(theta.dtype)
        return theta[:, None] + torch.cat([steps, -steps])

    def slopes(self, heights: Tensor) -> Tensor:
        """Gradients (n, d, ...) in the scaled theta, from heights (n, 2d, ...) on the stencil."""
        up, down = heights.chunk(2, 1)
        return (up - down) / (2 * self.step * self.scaler.factor).to(heights.dtype)[:, None]

    def forward(self, batch: Batch, progress: float) -> Tensor:
        """Each group must pick its own theta from the batch's (Durkan et al. 2020). Where the model gives the
        score of a group's joint with its local sites, whose conditional mean is the score that is wanted, the
        network's is regressed on it (Brehmer et al. 2020).
        """
        theta, phi = batch["theta"], self.phi(batch["scaled"])
        logits = phi @ self.psi(theta).T
        loss = (logits.logsumexp(2) - logits.diagonal(dim1=0, dim2=2).T).mean(1)
        score = self.slopes(self.psi(self.stencil(theta))) @ phi.mT
        log_variance = self._log_variance(theta)
        weight = (-log_variance).exp()
        spread = batch.get("score", score.detach()).square().mean(2) + 0.1
        side = (spread * weight + log_variance).mean(1)
        loss = loss + side - side.detach()  # it trains the variance, and says nothing of the likelihood
        if "score" not in batch:
            return loss
        # Validation needs units that stand still.
        weight = weight.detach() if self.training else 1 / spread
        return 0.1 * loss + (weight * (score - batch["score"]).square().mean(2)).mean(1)


class Locals(nn.Module):
    """q(a group's local sites | its data, the global sites). A flow, for its speed."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        options = FlowOptions(spline_layers=1 if sizes.local_size == 1 else None, width=LOCAL_WIDTH)
        self.factor = Conditional(
            sizes.columns + sizes.global_size, 0, sizes.local_size, LOCAL_WIDTH, options, None
        )

    def frame(self, known: Tensor, dtype: torch.dtype) -> Frame:
        return self.factor(known, known[:, :0].float(), dtype)

    def forward(self, batch: Batch, progress: float) -> Tensor:
        return self.factor.loss(
            batch["known"], batch["known"][:, :0].float(), batch["local"][:, None], progress
        )


class GroupNetwork(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.columns = Scaler(sizes.columns)
        self.likelihood = Likelihood(sizes)
        self.locals = Locals(sizes) if sizes.local_size else None

    def known(self, scaled: Tensor, theta: Tensor) -> Tensor:
        """The local factor's inputs (n * groups, .), for `scaled (n or 1, groups, .)` and `theta (n, d)`."""
        lead = (len(theta), scaled.shape[1], -1)
        parts = [scaled.double().expand(lead), self.likelihood.scaler(theta)[:, None].expand(lead)]
        return torch.cat(parts, -1).flatten(0, 1)
