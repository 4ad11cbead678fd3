"""What it means for a verdict that the model's density was itself learned from simulations."""

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, RunHandler, Values
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.learned import Learned
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.tensors import spaced

CAVEAT = "The draws rest on a learned likelihood, and nothing has checked it against its simulator."
REMEDY = "Check the data's units, and train the likelihood on priors that cover the posterior."


def qualified(
    checks: dict[str, np.ndarray], program: Program, data: Datasets, values: Values, draws: int = 200
) -> dict[str, np.ndarray]:
    """The checks, with no "pass" where the model makes a learned likelihood at the returned `values`.

    A data set fails if too many of its draws use that likelihood beyond the range of its training.
    """
    if not program.model.has_learned:
        return checks
    causes: dict[str, int] = {}

    def task(instance: Instance, given: Values) -> Values:
        return {"": _finding(instance, given, causes)}

    count = min(draws, next(iter(values.values())).shape[1])
    is_whole = values.keys() == data.layout.of_kind(*UNKNOWN).keys()
    run = program.evaluation.map if is_whole else program.map_flat
    findings = run(task, data, {name: spaced(value, count) for name, value in values.items()}, count)[
        ""
    ].cpu()
    verdicts, reasons = checks["verdict"].astype("U9"), checks["reason"].copy()
    for row, found in enumerate(findings):
        if (share := float((found > 0).double().mean())) > CRITERIA.max_untrained_share:
            cause = list(causes)[int(found[found > 0].mode().values) - 1]
            failure = (
                f"In {share:.0%} of the draws, {cause} lies outside the learned likelihood's trained range."
            )
            verdicts[row], reasons[row] = "fail", f"{failure} {REMEDY} {reasons[row]}".strip()
        elif (found >= 0).any() and verdicts[row] != "fail":
            verdicts[row], reasons[row] = "unchecked", CAVEAT
    return checks | {"verdict": verdicts, "reason": reasons}


def _finding(instance: Instance, given: Values, causes: dict[str, int]) -> Tensor:
    """-1 if this run makes no learned likelihood, 0 if all is in range, and else the number of a cause."""
    run = RunHandler(instance, given)
    visits = [visit for visit in instance.run_with(run).values() if isinstance(visit.base, Learned)]
    sampled = {visit.base.token for visit in visits}
    uses = [made.beyond_training(None) for made in run.learned if made.token not in sampled]
    for visit in visits:
        masks = [mask != 0 for mask in (visit.mask, visit.weights) if mask is not None]
        flags = visit.base.beyond_training(visit.value if visit.kind is Kind.OBSERVED else None)
        for mask in masks:
            flags = {cause: flag & mask for cause, flag in flags.items()}
        uses.append(flags)
    finding = torch.tensor(0 if uses else -1)
    for flags in uses:
        for cause, flag in reversed(flags.items()):
            finding = torch.where(flag.any(), causes.setdefault(cause, len(causes) + 1), finding)
    return finding
