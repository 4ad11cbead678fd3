"""Is a guide right for this one data set? A test that needs no reference posterior."""

from typing import Any

import pandas as pd
import torch
from torch import Generator, Tensor
from torch.nn import functional

from pyro_amortize.arguments import Arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.devices import one_torch_thread
from pyro_amortize.diagnostics.hooks import unseen_simulations
from pyro_amortize.diagnostics.reports import Report, check_level
from pyro_amortize.guides.guide import Guide
from pyro_amortize.internals import exclusive
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.reading import read
from pyro_amortize.randomness import draw_seed, generator, integers, seeded, uniform
from pyro_amortize.summaries.layers import Scaler, squash

MIN_SIMULATIONS, MAX_COORDINATES, MAX_SUMMARIES = 100, 32, 12
DRAWS, OBSERVED_DRAWS = 64, 500  # of the guide, to standardise each posterior, and to judge the data set's
WIDTH, EPOCHS, BATCH, LEARNING_RATE = 16, 8, 128, 0.01


class LocalC2STReport(Report):
    """What `local_c2st` found: the `statistic`, its `p_value`, and whether the guide `passed` at `level`."""

    def __init__(self, statistics: Tensor, simulations: int, level: float) -> None:
        self.statistic, self.level = float(statistics[0]), level
        self.p_value = float((statistics >= statistics[0]).double().mean())
        self.passed = self.p_value > level
        row = {"simulations": simulations, "statistic": self.statistic, "p_value": self.p_value}
        self.table = pd.DataFrame([row | {"passed": self.passed}], index=["local C2ST"])

    @property
    def sentence(self) -> str:
        test = f"(p = {self.p_value:.3g}, at the {100 * self.level:g}% level)"
        if self.passed:
            return f"No error was found in the guide's raw posterior for this data set {test}."
        return f"The guide's raw posterior for this data set is WRONG {test}. Train on more simulations."


def local_c2st(
    guide: Guide,
    /,
    *args: Any,
    num_simulations: int = 2000,
    simulations: Any = None,
    num_permutations: int = 99,
    level: float = 0.05,
    seed: int | None = None,
    **kwargs: Any,
) -> LocalC2STReport:
    """Test a guide's raw posterior for one data set (Linhart et al. 2023, https://arxiv.org/abs/2306.03580).

    A classifier learns to tell each simulation's true latents from one of the guide's draws, given the data.
    The statistic is the mean squared distance of its probability from 1/2, at the guide's draws for this data
    set. Under the null the two are exchangeable, so classifiers on swapped pairs give the p-value. It sees
    the data through the guide's summaries, and so cannot find information that those have lost.

    >>> pa.diagnostics.local_c2st(guide, x, y).p_value  # doctest: +SKIP

    Args:
        guide: A trained guide.
        args, kwargs: The data set, as the model's arguments.
        num_simulations: New ones, on the data set's own sizes and covariates.
        simulations: Stored ones in their place, as for `calibrate`.
        num_permutations: The classifiers that are trained under the null.
        level: The chance of failing a right posterior.
        seed: Makes the report repeatable.
    """
    check_level(level)
    if not isinstance(guide, Guide) or guide.trained is None or guide.config.proposer.serves_any_size:
        raise ValueError(
            "local_c2st takes a trained guide with no compose=, such as pa.FlowGuide(model).fit()."
        )
    if (num_permutations + 1) * level < 1:
        raise ValueError(f"num_permutations={num_permutations} is too few to reach the level {level}.")
    trained, arguments, rng = guide.trained, Arguments(*args, **kwargs), generator(seed, guide.reader.device)
    with exclusive(), one_torch_thread(), seeded(draw_seed(rng)), torch.no_grad():
        program = guide.reader.as_trained(trained, arguments)
        ((_, observed),) = read(program, [arguments], many=False)
        parts = unseen_simulations(rng, program, guide, arguments, num_simulations, stored=simulations)
        if (count := sum(map(len, parts))) < MIN_SIMULATIONS:
            raise ValueError(
                f"local_c2st needs at least {MIN_SIMULATIONS} unseen simulations, and has {count}."
            )

        def described(data: Datasets, truth: Tensor | None, n: int) -> tuple[Tensor, Tensor]:
            """Any truth and `n` draws, standardised by further draws; and the summaries of the data."""
            q, summaries = trained.amortizer(JointDensity(program, data, compile=False))
            z = q.sample(rng, n + DRAWS)
            z = z if truth is None else torch.cat([truth, z], 1)
            z = program.unconstrain(data, program.constrain(data, z)[0])  # spreads integers over their cells
            z, others = z[..., :MAX_COORDINATES].float().tensor_split([-DRAWS], 1)
            centre, spread = others.mean(1, keepdim=True), others.std(1, keepdim=True)
            return squash((z - centre) / spread), torch.cat([summaries, centre[:, 0], spread[:, 0].log()], 1)

        pairs, summaries = map(
            torch.cat, zip(*(described(p.data, p.z[:, :1], 1) for p in parts), strict=True)
        )
        draws, own = described(observed, None, OBSERVED_DRAWS)
        context = _principal_components(torch.cat([summaries, own]), count)
        found = _statistics(
            rng, _inputs(pairs, context[:-1]), _inputs(draws, context[-1:])[0], num_permutations
        )
    return LocalC2STReport(found, count, level)


def _principal_components(summaries: Tensor, count: int) -> Tensor:
    """On the axes of the first `count` rows."""
    scaler = Scaler(summaries.shape[1]).to(summaries.device)
    scaler.fit(summaries[:count])
    scaled = squash(scaler(summaries))
    _, spreads, axes = torch.linalg.svd(scaled[:count], full_matrices=False)
    return scaled @ axes[:MAX_SUMMARIES].T * count**0.5 / spreads[0]


def _inputs(z: Tensor, context: Tensor) -> Tensor:
    return torch.cat([z, (z.square() - 1) / 2, context[:, None].expand(-1, z.shape[1], -1)], 2)


def _statistics(rng: Generator, pairs: Tensor, draws: Tensor, num_permutations: int) -> Tensor:
    """That of the classifier on `pairs` (n, 2, k) as they are, then those on pairs swapped at random.

    All are trained together, from the same weights and on the same batches.
    """
    count, size, members = len(pairs), pairs.shape[2], 1 + num_permutations
    signs = torch.where(uniform(rng, members, count) < 0.5, -1.0, 1.0)
    signs[0] = 1
    first = (2 * uniform(rng, 1, size + 1, WIDTH) - 1) * (3 / size) ** 0.5
    hidden, last = (
        x.requires_grad_() for x in (first.repeat(members, 1, 1), first.new_zeros(members, WIDTH, 1))
    )

    def logits(inputs: Tensor) -> Tensor:
        return (functional.silu(functional.pad(inputs, (0, 1), value=1.0) @ hidden) @ last)[..., 0]

    steps = max(EPOCHS * count // BATCH, 40)
    optimiser = torch.optim.AdamW([hidden, last], LEARNING_RATE, weight_decay=0.1)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        rows = integers(rng, count, (BATCH,))
        with torch.enable_grad():
            true, drawn = logits(pairs[rows].flatten(0, 1)).unflatten(1, (-1, 2)).unbind(2)
            optimiser.zero_grad()
            functional.softplus(signs[:, rows] * (drawn - true)).mean(1).sum().backward()
        optimiser.step()
    at_draws = logits(draws)  # a pair's loss leaves the level of the logits open
    return ((at_draws - at_draws.mean(1, keepdim=True)).sigmoid() - 0.5).square().mean(1)
