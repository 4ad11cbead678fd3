"""The terms of the log joint as tables over the discrete sites that are summed out."""

from collections import defaultdict
from collections.abc import Collection

from pyro import poutine

from pyro_amortize import internals
from pyro_amortize.program.enumeration import Enumerating
from pyro_amortize.program.execution import Instance, Kind, Values, Visits
from pyro_amortize.results.elimination import Factor, cavities, homes


def leave_one_out(instance: Instance, given: Values, nesting: int, names: Collection[str]) -> Values:
    """For each point of these sites, its log density given the continuous latents and every other point.

    That is what leave-one-out needs (Bürkner, Gabry and Vehtari 2021, arXiv 1810.10559). Where a point has
    its label to itself, it is the density of the mixture.
    """
    factors = _enumerated(instance, given, nesting)[1]
    # In float32, the sum over a long series would blur each point's own share of it.
    exact = {name: Factor(f.table.double(), f.labels, f.plates) for name, f in factors.items()}
    weights, terms = cavities(list(exact.values())), {}
    for name in names:
        factor, dims = exact[name], tuple(range(len(exact[name].labels)))
        term = factor.table
        if dims:
            term = (weights[factor] + term).logsumexp(dims) - weights[factor].logsumexp(dims)
        terms[name] = term.to(factors[name].table.dtype)
    return terms


def private_labels(instance: Instance, given: Values, nesting: int) -> set[str]:
    """The summed sites of which each element reaches one point of the data, and nothing else.

    Such a label is noise of its point, so a replicate of the data draws it afresh.
    """
    visits, factors = _enumerated(instance, given, nesting)
    data = [factor for name, factor in factors.items() if visits[name].kind is Kind.OBSERVED]
    if len(data) == 1 and not data[0].plates:
        return set()  # the data are one point, such as a whole series, so its labels are parameters
    home = homes(factors.values())
    reached: dict[str, set[str]] = {}  # for each private label, the observed site that it reaches, if any
    holders = defaultdict(list)
    for name, factor in factors.items():
        for held in factor.labels:
            holders[held].append(name)
    for label in reversed([name for name in visits if name in home]):  # a label's children come first
        readers = [name for name in holders[label] if name != label]
        if all(
            (name in reached or visits[name].kind is Kind.OBSERVED)
            and set(factors[name].plates) == set(home[label])
            for name in readers
        ):
            sites: set[str] = set().union(*(reached.get(name, {name}) for name in readers))
            if len(sites) <= 1:
                reached[label] = sites
    return set(reached)


def _enumerated(instance: Instance, given: Values, nesting: int) -> tuple[Visits, dict[str, Factor]]:
    with poutine.trace() as tracer, poutine.enum(first_available_dim=-nesting - 1):
        visits = instance.run_with(Enumerating(instance, given))
    # Under `pyro.markov` a dimension stands for one label after another, so Pyro numbers them as they come.
    numbers = {name: internals.enumerated_ids(tracer.trace.nodes[name]) for name in visits}
    labels = {max(numbers[name].values()): name for name in visits if visits[name].kind is Kind.SUMMED}
    return visits, {
        name: _factor(name, visits, {dim: labels[number] for dim, number in numbers[name].items()}, nesting)
        for name, visit in visits.items()
        if visit.is_scored
    }


def _factor(name: str, visits: Visits, labels: dict[int, str], nesting: int) -> Factor:
    """The site's table has the dimensions of labels, then `nesting` for plates, then those of `to_event`."""
    visit = visits[name]
    table, own_event = visit.log_prob(), len(getattr(visit.base, "event_shape", ()))
    inner = 0 if visit.mask is False else visit.event_dim - own_event
    table = table[(None,) * (nesting + inner - table.dim())]
    outer = table.dim() - inner - nesting
    held = {labels[dim - outer - nesting]: size for dim, size in enumerate(table.shape[:outer]) if size > 1}
    if inner and visit.frames and any(set(visits[label].frames) == set(visit.frames) for label in held):
        table, inner = table.flatten(-inner).sum(-1), 0  # the columns of a row with one label are one point
    shape, plates = list(table.shape[outer:]), {}
    for frame in visit.frames:
        if frame.vectorized:
            shape[frame.dim - inner], plates[frame.dim - inner] = frame.size, frame.name
    # Leading dimensions of length 1 only fill the room for plates, unless the data have them too.
    rank = max(
        [inner, *(-dim for dim in plates), *(len(shape) - dim for dim, n in enumerate(shape) if n > 1)]
    )
    if visit.argument is not None:
        rank = max(rank, visit.argument.dim() - visit.event_dim + inner)
    table = table.expand([*table.shape[:outer], *shape]).reshape(
        [*held.values(), *shape[len(shape) - rank :]]
    )
    return Factor(table, tuple(held), tuple(plates.get(dim, (name, dim)) for dim in range(-rank, 0)))
