"""Training on a fixed set of examples, for the networks that are no guide."""

import math
import warnings
from collections.abc import Callable

from torch import nn

from pyro_amortize.budget import Budget
from pyro_amortize.guides.trainer import PATIENCE
from pyro_amortize.nn.estimators import OptimiserSettings
from pyro_amortize.simulation.joint import Tally
from pyro_amortize.training import Plan, Record, train
from pyro_amortize.training.examples import Batch, cut, size_of, stream


def fit_examples(
    network: nn.Module,
    examples: list[Batch],
    held_out: list[Batch],
    steps: float,
    batch_size: Callable[[Batch], int],
    budget: Budget,
    decay: float = 10.0,
) -> list[Record]:
    """Minimise `network.loss`, and freeze the best weights. Weight decay is `decay` / sqrt(examples)."""
    plan = Plan(
        steps=max(int(steps), 1),
        learning_rate=OptimiserSettings.learning_rate,
        weight_decay=min(decay / math.sqrt(sum(map(size_of, examples))), 0.3),
        average=OptimiserSettings.average,
        soap=True,
        deadline=budget.deadline,
        patience=PATIENCE,
    )
    outcome = train(network, stream(lambda: examples, 1, batch_size), cut(held_out, 2048), plan)
    network.eval().requires_grad_(False).zero_grad()
    return outcome.history


def warn_of_dropped(tally: Tally, whose: str) -> None:
    if tally.share >= 0.01:
        warnings.warn(
            f"Dropped {tally.share:.1%} of the simulations of {whose}: {tally.reason}. What was learned "
            "holds given that a simulation succeeds.",
            stacklevel=3,
        )
