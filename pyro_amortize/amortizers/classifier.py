"""A network that names the model behind a data set.

Under the cross-entropy loss on simulations of equally likely models, its best answer is the posterior
p(model | data) (Radev et al. 2021, https://arxiv.org/abs/2004.10629).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.networks.encoder import Encoder, Inputs
from pyro_amortize.summaries.scaling import squash
from pyro_amortize.summaries.vectors import GatedMLP


class Classifier(nn.Module):
    """`example` is some output of the encoder's `prepare`."""

    def __init__(self, encoder: Encoder, example: Inputs, classes: int, width: int = 32) -> None:
        super().__init__()
        self.encoder = encoder
        inputs = self._read({name: value[:2] for name, value in example.items()}).shape[1]
        self.head = nn.Sequential(GatedMLP(inputs, width, 2), nn.Linear(width, classes, dtype=torch.float32))

    def forward(self, inputs: Inputs) -> Tensor:
        """The models' logits, (B, classes)."""
        return self.head(self._read(inputs))

    def loss(self, batch: Inputs, progress: float) -> Tensor:
        return functional.cross_entropy(self(batch), batch["model"], reduction="none")

    def _read(self, inputs: Inputs) -> Tensor:
        return torch.cat([squash(inputs["features"]), self.encoder(inputs)[0]], 1)
