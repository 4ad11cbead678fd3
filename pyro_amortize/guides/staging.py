"""Training the frame before the estimator, where simulations are limited.

The two overfit at different times, and a frame that keeps moving blurs the fine structure of the residual.
Held still, it also makes the estimator's validation losses comparable with each other.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.estimators import Estimator
from pyro_amortize.estimators.base import Recipe
from pyro_amortize.guides.frames import Frame, student_log_prob

HEAD_DEGREES = 8.0
FRAME_RECIPE = Recipe(learning_rate=8e-3, weight_decay=0.01, average=0.99)


class GatedMLP(nn.Module):
    """A linear map in, then blocks h + W3 (silu(W1 h) * W2 h) (Shazeer 2020, "GLU Variants")."""

    def __init__(self, in_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.out_features = width
        self.first = nn.Linear(in_features, width)
        self.inner = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.to(torch.float32)

    def forward(self, vectors: Tensor) -> Tensor:
        hidden = self.first(vectors)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            gate, value = inner(hidden).chunk(2, -1)
            hidden = hidden + outer(functional.silu(gate) * value)
        return hidden


class StudentT(Estimator):
    """Stands in for the estimator while a frame is trained alone."""

    has_density = False

    def __init__(self, features: int, budget: int | None) -> None:
        super().__init__(features)
        self.recipe = FRAME_RECIPE.within(budget)

    def loss(self, z: Tensor, context: Tensor, progress: float) -> Tensor:
        return -student_log_prob(z, HEAD_DEGREES).mean(1)


class FrameObjective(nn.Module):
    """The Student-t loss of the frames that `locate` computes from the features, with the weights `parts`."""

    def __init__(
        self,
        locate: Callable[[Tensor, Tensor, torch.dtype], Frame],
        parts: Sequence[nn.Module],
        shape: StudentT,
    ) -> None:
        super().__init__()
        self.locate, self.parts, self.shape = locate, nn.ModuleList(parts), shape

    def forward(self, batch: dict[str, Tensor], progress: float) -> Tensor:
        features, z = batch["features"], batch["z"]
        frame = self.locate(features, features[:, :0].float(), z.dtype)
        return frame.log_det[:, 0].float() + self.shape.loss(frame.whiten(z), frame.context, progress)
