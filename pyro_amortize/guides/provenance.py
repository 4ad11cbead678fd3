"""Whether stored simulations are draws from the model that they are said to come from."""

import numpy as np
import torch
from scipy import stats
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.density.joint import prior_draws
from pyro_amortize.program.execution import UNKNOWN
from pyro_amortize.program.layout import join
from pyro_amortize.program.program import Program
from pyro_amortize.simulation.joint import JointDraws, Tally, simulate
from pyro_amortize.simulation.sources import split
from pyro_amortize.summaries.layers import spread_rows

COMPARED, COMPARED_IF_SLOW, MAX_COLUMNS = 4000, 1000, 200


def mismatch(rng: Generator, program: Program, stored: list[JointDraws], dropped: float) -> str:
    """How they differ from the model, in words, or "". The `dropped` share may explain as large a gap."""
    count = COMPARED if program.evaluation.method == "vmap" else COMPARED_IF_SLOW
    parts = split(stored, max(min(count, 2**22 // program.example.elements), 50))[0]
    return _prior_mismatch(rng, program, parts, dropped) or _likelihood_mismatch(rng, program, parts, dropped)


def _prior_mismatch(rng: Generator, program: Program, parts: list[JointDraws], dropped: float) -> str:
    """Each coordinate is compared, and each one's sum with the next, which shows a correlation."""
    if program.structure.no_prior_draws:
        return ""
    example, stored = program.example, torch.cat([part.z[:, 0] for part in parts])
    drawn = prior_draws(rng, program, example, len(stored))[0]
    names = _site_of_each_coordinate(program)
    ranks = torch.cat([stored, drawn]).argsort(0).argsort(0).double()
    columns = torch.cat([ranks, ranks[:, 1:] + ranks[:, :-1]], 1)
    if (column := _differing(columns[: len(stored)], columns[len(stored) :], dropped)) is None:
        return ""
    return f"the stored values of '{names[column % len(names)]}' do not follow its prior"


def _site_of_each_coordinate(program: Program) -> list[str]:
    layout = program.example.layout
    places = layout.unpack(torch.arange(layout.size, device=program.model.device)[None, None])
    names = {int(place): name for name, own in places.items() for place in own.flatten().tolist()}
    return [names[place] for place in range(layout.size)]


def _likelihood_mismatch(rng: Generator, program: Program, parts: list[JointDraws], dropped: float) -> str:
    """The density of the stored data is compared with that of new data, at the same parameters."""
    structure = program.structure
    if structure.no_density or structure.no_simulator or not program.simulation.is_vectorised:
        return ""
    values = join([part.values for part in parts])
    latents = {name: values[name] for name in program.example.layout.of_kind(*UNKNOWN)}
    again = simulate(rng, program, program.example, sum(map(len, parts)), latents, Tally())
    if not again:
        return ""
    stored, new = (torch.cat([program.log_joint(p.data, p.z) for p in side]) for side in (parts, again))
    if len(stored) == len(new):  # the prior's term is common to a pair, and would only blur the rest
        stored, new = stored - new, new - stored
    if _differing(stored[: len(stored) // 2], new[len(new) // 2 :], dropped) is None:
        return ""
    return "the stored data do not follow the model's likelihood"


def _differing(first: Tensor, second: Tensor, dropped: float) -> int | None:
    """The column in which the two samples differ most, if Kolmogorov and Smirnov's test finds one."""
    columns = spread_rows(first.T, MAX_COLUMNS).tolist()
    tests = [stats.ks_2samp(first[:, j].cpu(), second[:, j].cpu(), method="asymp") for j in columns]
    worst = int(np.nanargmin([test.pvalue for test in tests]))
    is_clear = tests[worst].pvalue < CRITERIA.stored_false_alarms / len(tests)
    return columns[worst] if is_clear and tests[worst].statistic > dropped + CRITERIA.min_stored_gap else None
