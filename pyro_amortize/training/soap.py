"""The axes along which Adam steps a weight matrix (Vyas et al. 2025, "SOAP").

https://arxiv.org/abs/2409.11321

Adam scales each coordinate alone, which is slow where gradients are correlated. Along the eigenvectors of the
gradients' row and column covariances they nearly are not, and a precise fit takes several times fewer steps.
"""

import torch
from torch import Tensor

LONGEST_SIDE = 256  # beyond this, the eigenvectors cost more than they save
STEPS_PER_SAMPLE, STEPS_PER_TURN = 2, 40
MEMORY = 0.98


class Rotation:
    """The eigenvectors of one matrix's gradient covariances, over its rows and over its columns."""

    def __init__(self, weight: Tensor) -> None:
        self.covariances = [weight.new_zeros(side, side) for side in weight.shape]
        self.axes = [torch.eye(side, dtype=weight.dtype, device=weight.device) for side in weight.shape]

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return weight.dim() == 2 and 0 < min(weight.shape) <= max(weight.shape) <= LONGEST_SIDE

    def tensors(self) -> list[Tensor]:
        return [*self.covariances, *self.axes]

    def into(self, matrix: Tensor) -> Tensor:
        return self.axes[0].T @ matrix @ self.axes[1]

    def back(self, matrix: Tensor) -> Tensor:
        return self.axes[0] @ matrix @ self.axes[1].T

    def learn(self, gradient: Tensor, moments: tuple[Tensor, Tensor], clipping: Tensor, step: int) -> None:
        """Note a gradient, and now and then turn the axes, and Adam's two moments with them."""
        if step % STEPS_PER_SAMPLE == 0:
            clipped = (gradient / clipping).nan_to_num_(0.0)  # all zeros if any gradient is not finite
            for covariance, side in zip(self.covariances, (clipped, clipped.T), strict=True):
                covariance.addmm_(side, side.T, beta=MEMORY)
        if step % STEPS_PER_TURN != STEPS_PER_TURN // 4:
            return
        turns = []
        for covariance, axes in zip(self.covariances, self.axes, strict=True):
            # In float64, since the solver can fail to converge on a float32 matrix of low rank.
            new = torch.linalg.eigh(covariance.double()).eigenvectors.to(axes.dtype)
            turns.append(axes.T @ new)
            axes.copy_(new)
        first, second = moments
        first.copy_(turns[0].T @ first @ turns[1])
        second.copy_(turns[0].square().T @ second @ turns[1].square())
