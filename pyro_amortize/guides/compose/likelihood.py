"""One group's likelihood of the global sites, learned as an exponential family."""

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.summaries.layers import GatedMLP, Scaler, squash

Batch = dict[str, Tensor]

# Saved weights depend on these three.
MAX_PLAIN_VALUE = 6.0  # scaled values enter the likelihood directly up to here
MAX_PLAIN, MAX_CROSSED = 8, 5  # columns that enter with their squares, and with all their products


class _Gated(GatedMLP):
    """Its blocks multiply, since log likelihoods are mostly products and squares."""

    def _gate(self, both: Tensor) -> Tensor:
        return functional.glu(both)


class Likelihood(nn.Module):
    """log p(group | theta) = phi(group) . psi(theta), up to a term that is free of theta.

    A group's score is the gradient of this in theta. So the sum of the scores of any number of groups is
    (sum of phi) . grad psi: one pass over the data, and no surplus priors to take out afterwards.
    """

    reach: Tensor  # the least and greatest theta of training
    step: Tensor  # of the central differences

    def __init__(self, num_columns: int, size: int, width: int, blocks: int, learned: int) -> None:
        super().__init__()
        self.plain = min(num_columns, MAX_PLAIN)
        columns = range(self.plain)
        pairs = [(i, j) for i in columns for j in columns if i == j or i < j < num_columns <= MAX_CROSSED]
        self.left, self.right = ([pair[side] for pair in pairs] for side in (0, 1))
        rank = 1 + self.plain + len(pairs) + learned
        self.data = nn.Sequential(_Gated(num_columns, width, blocks), nn.Linear(width, learned))
        self.trunk = _Gated(size, width, blocks)
        self.natural = nn.Linear(width + 2 * size, rank)
        self.log_gain = nn.Linear(size, rank, bias=False)
        self.log_variance = nn.Sequential(nn.Linear(size, 32), nn.SiLU(), nn.Linear(32, size))
        for parameter in (self.natural.weight, self.natural.bias, self.log_gain.weight):
            nn.init.zeros_(parameter)
        self.float()
        self.scaler = Scaler(size)
        self.register_buffer("reach", torch.zeros(2, size, dtype=torch.float64))
        self.register_buffer("step", torch.ones(size, dtype=torch.float64))

    def phi(self, scaled: Tensor) -> Tensor:
        plain = scaled[..., : self.plain].clamp(-MAX_PLAIN_VALUE, MAX_PLAIN_VALUE).float()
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
        plain, soft = scaled.clamp(-MAX_PLAIN_VALUE, MAX_PLAIN_VALUE), 2 * (scaled / 2).asinh()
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

    def loss(self, rng: Generator, batch: Batch, progress: float) -> Tensor:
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

    def local_inputs(self, scaled: Tensor, theta: Tensor) -> Tensor:
        """The local factor's inputs (n * groups, .), for `scaled (n or 1, groups, .)` and `theta (n, d)`."""
        lead = (len(theta), scaled.shape[1], -1)
        return torch.cat(
            [scaled.double().expand(lead), self.scaler(theta)[:, None].expand(lead)], -1
        ).flatten(0, 1)
