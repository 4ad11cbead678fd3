"""The raw guide's importance efficiency beside a Gaussian fit's, and the weights of two modes.

python -m examples.benchmarks.efficiency
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import pyro_amortize as pa
from examples.benchmarks.harness import cached, print_table, trained
from examples.benchmarks.problems import PROBLEMS, positive_slope_share
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.guides.guide import learner_of
from pyro_amortize.program.reading import read
from pyro_amortize.samplers.laplace import fit_gaussian

DATASETS, DRAWS = 200, 1000
MAX_SECONDS = {"logistic": None, "poisson": 100, "student": 100, "growth": 100, "squared slope": 100}


@torch.no_grad()
def efficiencies(name: str) -> dict[str, Any]:
    """Medians over data sets of (sum w)^2 / (n sum w^2), with no smoothing and no added tails."""
    datasets = PROBLEMS[name].simulate(DATASETS, seed=2)[0]
    guide, seconds = trained(name, max_seconds=MAX_SECONDS[name])
    program, fitted = learner_of(guide).ready(pa.Arguments(*datasets[0]))
    ((_, data),) = read(program, datasets, many=True)

    def median(z: Tensor, log_q: Tensor) -> float:
        weights = (program.log_joint(data, z) - log_q).softmax(1)
        return (1 / weights.square().sum(1)).nan_to_num(0).median().item() / DRAWS

    joint, amortizer = JointDensity(program, data), fitted.amortizer
    q, plain = amortizer(joint).q, getattr(amortizer, "base", amortizer)(joint).q
    loc, scale, _ = fit_gaussian(joint.value_and_grad, plain.loc, plain.matrix, 3)
    gaussian = torch.distributions.MultivariateNormal(loc, scale_tril=scale)
    z = gaussian.sample((DRAWS,))
    return {
        "model": name,
        "whitening": fitted.report.whitening,
        "guide": median(*q.sample_and_log_prob(DRAWS)),
        "Gaussian fit alone": median(z.transpose(0, 1), gaussian.log_prob(z).T),
        "without gradients": median(*plain.sample_and_log_prob(DRAWS)),
        "training seconds": seconds,
    }


def two_modes(refine: bool) -> dict[str, Any]:
    datasets = PROBLEMS["squared slope"].simulate(DATASETS, seed=2)[0]
    mcmc = pa.Amortized(trained("squared slope")[0], DRAWS, refine=refine, seed=0, disable_progbar=True)
    mcmc.run_many(datasets)
    exact = torch.tensor([positive_slope_share(*data) for data in datasets])
    errors = ((mcmc.get_samples()["slope"] > 0).float().mean(0) - exact).abs()
    passed = torch.as_tensor(mcmc.to_arviz().checks["verdict"].values == "pass")
    return {
        "draws": "refined" if refine else "raw",
        "weights within 0.1": int((errors <= 0.1).sum()),
        "worst error": errors.max().item(),
        "passed": int(passed.sum()),
        "passed, but off by more": int((passed & (errors > 0.1)).sum()),
    }


def table(measure: Callable[[Any], dict[str, Any]], cases: list[Any]) -> None:
    print_table([cached("efficiency", str(case), lambda case=case: measure(case)) for case in cases])
    print()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", pa.PosteriorWarning)  # the table counts the failures
    table(efficiencies, list(MAX_SECONDS))
    table(two_modes, [False, True])
