"""Leave-one-out cross-validation, in which the points that importance sampling cannot serve are refitted."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.density.joint import JointDensity, prior_draws
from pyro_amortize.devices import one_torch_thread
from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.internals import exclusive
from pyro_amortize.program.execution import Instance, Kind
from pyro_amortize.program.layout import Padding
from pyro_amortize.progress import silenced
from pyro_amortize.randomness import draw_seed, generator, seeded
from pyro_amortize.results.building import build_result
from pyro_amortize.results.elpd import pointwise_loo, read_pointwise, with_refits
from pyro_amortize.results.groups import present_points
from pyro_amortize.results.pointwise import is_one_normal_vector, log_likelihoods, pointwise_task
from pyro_amortize.results.replaying import on_every_draw, on_first_draw
from pyro_amortize.results.run import Draws, Run
from pyro_amortize.run.amortized import Amortized, last_run
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.interfaces import LogDensity
from pyro_amortize.samplers.ladder import run_ladder

REFIT_DRAWS = 4000  # a point that needs a refit lies in a tail of its predictive density, which takes many
BATCH_VALUES = 2**24  # drawn values, over the refits that are made together


def loo(amortized: Amortized, var_name: str | None = None, *, max_refits: int = 100) -> Any:
    """ArviZ's pointwise `loo`, with the points of high k-hat fitted again, all in one batch.

    A refitted point gets its exact term and a k-hat of 0. The result works in `az.compare`.

    >>> az.compare({name: pa.diagnostics.loo(fit) for name, fit in fits.items()})  # doctest: +SKIP

    Args:
        amortized: After `run`; or one data set of `run_many`, as `many[label]`.
        var_name: The observed site, if there are several.
        max_refits: The most points to fit again, the worst first. A warning tells of any others.
    """
    if not isinstance(amortized, Amortized):
        raise TypeError(f"loo takes an Amortized, since it fits again, and not {type(amortized).__name__}.")
    run = last_run(amortized)
    if run.many:
        raise ValueError("loo takes one data set. After run_many, pass many[label].")
    if amortized.tilt is not None:
        raise ValueError("loo does not follow tilt=. Put the tilt in the model with pyro.factor.")
    (part,), rng = run.require_draws(), generator(amortized.seed, run.parts[0].program.model.device)
    with (
        exclusive(),
        one_torch_thread(),
        silenced(amortized.disable_progbar),
        seeded(draw_seed(rng)),
        torch.no_grad(),
    ):
        (terms,) = log_likelihoods([part])
        if (name := var_name or next(iter(terms), None)) not in terms or (
            var_name is None and len(terms) > 1
        ):
            raise ValueError(
                f"var_name must be one of the sites with a likelihood, {list(terms)}, not {var_name!r}."
            )
        assert name is not None
        own, present = terms[name], present_points(part.data, {n: x.cpu().numpy() for n, x in terms.items()})
        points = torch.as_tensor(present.get(name, np.ones(own.shape[2:], bool))).flatten().nonzero()[:, 0]
        result = pointwise_loo(_as_result(run, name, own, present))
        pareto_k, limit = read_pointwise(result)
        high = np.flatnonzero(~(pareto_k <= limit))
        chosen = high[np.argsort(-pareto_k[high], kind="stable")][:max_refits]
        exact, passed = _refitted(rng, part, name, own.shape[2:], points[chosen])
    if left := len(high) - int(passed.sum()):
        warnings.warn(
            f"{left} of the {len(high)} points with a high k-hat have no exact term, so do not trust this "
            "LOO: " + ("raise max_refits=." if len(high) > max_refits else "their fits failed their checks."),
            PosteriorWarning,
            stacklevel=2,
        )
    return with_refits(result, chosen[passed], exact[passed])


def _as_result(run: Run, name: str, terms: Tensor, present: dict[str, np.ndarray]) -> Any:
    (part,) = run.parts
    drawn = {"posterior": part.values, "log_likelihood": {name: terms}}
    groups = {
        group: {n: x.cpu().numpy() for n, x in run.by_chain(own).items()} for group, own in drawn.items()
    }
    groups["observed_data"] = {n: x[0].cpu().numpy() for n, x in part.data.observed.items() if n == name}
    plates = {n: site.plates for n, site in part.data.layout.sites.items()}
    return build_result(
        groups, plates=plates, many=False, present={n: x for n, x in present.items() if n == name}
    )


def _refitted(
    rng: Generator, part: Draws, name: str, shape: torch.Size, points: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's log predictive density given all the others, and whether its fit passed."""
    task, exact, passed = pointwise_task(part), [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
    assert task is not None
    size = max(BATCH_VALUES // (REFIT_DRAWS * part.data.layout.size), 1)
    for own in points.split(size) if len(points) else ():
        result = run_ladder(rng, _without(part, name, shape, own), None, None, REFIT_DRAWS)
        for point, z in zip(own.tolist(), result.draws, strict=True):
            draws = replace(part, values=part.program.complete(part.data, z[None]))
            terms = on_every_draw(lambda *given, at=point: {"": task(*given)[name].flatten()[at]}, draws)[""]  # type: ignore[misc]
            exact.append(terms.double().logsumexp(1).cpu() - math.log(REFIT_DRAWS))
        passed.append(result.passed.cpu())
    return torch.cat(exact).numpy(), torch.cat(passed).numpy()


def _without(part: Draws, name: str, shape: torch.Size, points: Tensor) -> LogDensity:
    """The posteriors that each lack one point."""
    program, layout, count = part.program, part.data.layout, len(points)
    data = part.data[torch.zeros(count, dtype=torch.long)]
    if not layout.of_kind(Kind.SUMMED) and not is_one_normal_vector(on_first_draw(Instance.run, part)[name]):
        kept = (torch.arange(shape.numel()) != points[:, None]).view(count, *shape).to(program.model.device)
        lengths = torch.ones(count, dtype=torch.long)
        return ProbedDensity(
            program, replace(data, padding=Padding(None, 1, lengths, {name: kept}, {1: layout}))
        )
    task = pointwise_task(part)
    assert task is not None

    def log_density(z: Tensor, rows: Tensor) -> Tensor:
        """The points are not independent, so a point's conditional density is divided out."""
        flat = z.flatten(0, 1)[None]
        terms = program.evaluation.map(task, part.data, program.constrain(part.data, flat)[0], flat.shape[1])
        own = (
            terms[name].reshape(*z.shape[:2], -1).take_along_dim(points.to(rows)[rows, None, None], 2)[..., 0]
        )
        return program.log_joint(part.data, flat).view_as(own) - own

    plain = JointDensity(program, part.data, compile=False)
    return FunctionDensity(
        log_density,
        count,
        layout.size,
        lambda rng, rows, n: prior_draws(rng, program, data[rows], n),
        is_differentiable=program.is_differentiable,
        cost=lambda points: 2 * plain.cost(points),
    )
