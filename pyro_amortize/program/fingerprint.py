"""The one test of whether a model has changed: run it again where it was run before, and compare.

Sites with a density are compared at a few made-up values. Those without one are compared by their
simulations, unless the simulator's code and the values that it reads are as they were.
"""

import math
import platform
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_amortize.program import made_up, reach
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import UNKNOWN, Instance, Kind, Values, Visit
from pyro_amortize.program.forward import Forward
from pyro_amortize.program.made_up import EXAMPLE, PATTERNS, SCALED, MadeUp, Pattern
from pyro_amortize.program.model import Model
from pyro_amortize.program.probing import density_or_stand_in, has_log_prob
from pyro_amortize.program.program import Program
from pyro_amortize.program.reach import Reach
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.sketches import Draw, Sample, random_streams
from pyro_amortize.randomness import seeded

Sums = dict[str, list[float]]  # by site
Terms = dict[str, tuple[Visit, Tensor]]  # each site with its pointwise density

_taken: WeakKeyDictionary[Program, "Fingerprint"] = WeakKeyDictionary()  # those that cost simulations


@dataclass
class Fingerprint:
    """What a model did on made-up arguments. Only `to_dict` is fit for a file: it owes nothing to the data.

    Attributes:
        arrays: The shapes of the example's arrays.
        numbers: Its scalar covariates.
        observed: The shapes of its observed sites.
        trials: The sums for each kind of argument on which the model ran.
        ranges: The coarse range of each covariate.
        simulations: Of a model with no density, on the arguments of the trial `simulated_on`.
        known: The states of the simulator's code and values in which it is known to give those simulations.
        volatile: The paths of the values that the simulator changes by running, such as a counter.
        platform: If the simulations are too few to clear a change of state, the `_platform` on which
            such a change counts by itself.
        simulates: Whether each trial holds a simulation, as in the files of earlier releases.
        example: The example's arrays.
        ignored: Sites that are not compared, and `held`, the values that they take in place of their own.
    """

    arrays: dict[str, list[int]]
    numbers: dict[str, Any]
    observed: dict[str, list[int]]
    trials: dict[str, Sums] = field(default_factory=dict)
    ranges: dict[str, list[Any]] = field(default_factory=dict)
    simulations: Sample | None = None
    simulated_on: str = SCALED
    known: list[Reach] = field(default_factory=list)
    volatile: list[str] = field(default_factory=list)
    platform: str | None = None
    simulates: bool = False
    example: Values = field(default_factory=dict, repr=False)
    ignored: list[str] = field(default_factory=list)
    held: list[Values] = field(default_factory=lambda: [{}], repr=False)

    @classmethod
    def of(cls, program: Program, ignoring: Collection[str] = (), is_brief: bool = False) -> "Fingerprint":
        """The model as it is now. Latent sites that it is `ignoring` may later change, even in support.

        One that `is_brief` spends few simulations, and then takes any change of the simulator as an edit.
        """
        if not ignoring and program in _taken and not _taken[program].changed_sites(program):
            return _taken[program]
        call, structure = program.example.call, program.structure
        labels = {name for axis in structure.axes for name in axis.labels}
        plain = {*structure.covariates} - {*structure.data, *structure.mask_arguments, *labels}
        fingerprint = cls(
            {name: list(array.shape) for name, array in call.arrays.items()},
            {
                name: number.item() if hasattr(number, "item") else number
                for name, number in call.numbers.items()
                if name in _scalar_inputs(program) and name not in structure.data
            },
            {name: list(value.shape[1:]) for name, value in program.example.observed.items()},
            ranges={name: made_up.coarse_range(a) for name, a in call.arrays.items() if name in plain},
            example=dict(call.arrays),
            ignored=list(ignoring),
            held=[
                {name: visit.value for name, visit in visits.items() if name in ignoring}
                for visits in program.probe.surveys
            ],
        )
        fingerprint._record(program, call, is_brief)
        if fingerprint.simulations and not ignoring:
            _taken[program] = fingerprint
        return fingerprint

    def to_dict(self) -> dict[str, Any]:
        """Without the example's trial, and without any hash that the data could have entered."""
        kept = (
            "arrays",
            "numbers",
            "observed",
            "ranges",
            "simulated_on",
            "volatile",
            "platform",
            "simulates",
        )
        is_made_up = self.simulations is not None and self.simulated_on != EXAMPLE
        trials = {name: sums for name, sums in self.trials.items() if name != EXAMPLE}
        known = [[state.named, "" if trials and state.rest == "" else None] for state in self.known[:1]]
        return {name: getattr(self, name) for name in kept} | {
            "trials": trials,
            "simulations": asdict(self.simulations) if self.simulations and is_made_up else None,
            "known": known,
        }

    def changed_sites(self, program: Program, call: Call | None = None) -> list[str]:
        """The sites that were added or removed, or whose density, support or simulations are not the same.

        The model is run as it is now, with the `unread` parts of `call`. The values in the call's arrays,
        and its scalar covariates, do not count.
        """
        call = call or program.example.call
        if not self.trials:  # the model ran on nothing that was made up, so only its code can tell
            is_same = not self.known or self.known[0].named == self._reach(program, call, {}).named
            return [] if is_same else list(self.observed or program.example.layout.sites)
        ignored, sample = set(self.ignored), self.simulations
        if sample and sample.streams not in (None, random_streams()):
            ignored.update(sample.names)
        changed: dict[str, None] = {}
        runs: dict[str, Terms] = {}
        generators = _generators(program, call)
        for trial, before in self.trials.items():
            if changed and PATTERNS[trial].tail:
                break  # one site's tail moves the sites after it, and would blame them too
            if trial != SCALED or EXAMPLE not in self.trials:
                runs[trial] = self._trial(program, call, trial, generators)
                differing = differing_sites(before, _sums(runs[trial]))
                changed |= {name: None for name in differing if name not in ignored}
        if changed or sample is None:
            return list(changed)
        state = self._reach(program, call, _made_up_run(runs))
        is_known = any(known.vouches_for(state) for known in self.known)
        if is_known and not state.reads_outside:
            return []
        with self._simulator(program, call, sample.names) as draw:
            if is_known and sample.first_repeats(draw, generators):  # a file that no code names could differ
                return []
            if self.known and self.known[0].named == state.named and self._lacks_program(program, call):
                return []
            sites = sample.changed(draw, generators)
        if not sites and self.platform == _platform():
            return sample.names
        if not sites and state.rest is not None:
            self.known.append(state)
        return sites

    def _lacks_program(self, program: Program, call: Call) -> bool:
        """Whether the simulator needs a file or a module that this machine lacks."""
        with seeded(0, _generators(program, call)), _plainly(program, call) as instance:
            instance = replace(instance, leaves=self._leaves(program, call, self.simulated_on))
            try:
                instance.run_with(Forward(instance, self.held[0]))
            except Exception as error:
                return isinstance(error, FileNotFoundError | ImportError)
        return False

    def _record(self, program: Program, call: Call, is_brief: bool) -> None:
        generators = _generators(program, call)
        runs = {trial: run for trial in PATTERNS if (run := self._trial(program, call, trial, generators))}
        self.trials = {trial: _sums(run) for trial, run in runs.items()}
        self.simulated_on = next((trial for trial in (SCALED, "positive") if trial in runs), EXAMPLE)
        if program.structure.no_density and not program.structure.no_simulator and self.simulated_on in runs:
            self._record_simulator(program, call, _made_up_run(runs), generators, is_brief)
        if runs.keys() <= {EXAMPLE}:  # first, since a file keeps only that one
            self.known.insert(0, self._reach(program, call, {}))

    def _record_simulator(
        self, program: Program, call: Call, run: Terms, generators: list[Any], is_brief: bool
    ) -> None:
        sampled = {name: visit for name, (visit, _) in run.items() if visit.kind in (Kind.OBSERVED, *UNKNOWN)}
        opaque = [name for name, visit in sampled.items() if not has_log_prob(visit)]
        names = [
            n for n, visit in sampled.items() if n in opaque or visit.kind is Kind.OBSERVED or not opaque
        ]
        choices = [self._roots(program, call, run, is_paired) for is_paired in (False, True)]
        before = [reach.leaves(roots) for roots in choices]
        # Few simulations will do only where a file knows the simulator's whole state, and no call varies it.
        is_brief &= "model" not in choices[0] and not any(isinstance(x, str) for x in call.values.values())
        with self._simulator(program, call, [name for name in names if name not in self.ignored]) as draw:
            if is_brief:
                with seeded(0, generators):
                    draw(0)
                counters = reach.changed_paths(before[0], reach.leaves(choices[0]))
                is_brief = Reach.of(choices[0], counters).rest == ""
            self.simulations = Sample.of(draw, generators, is_brief)
        self.platform = _platform() if is_brief and not self.simulations.is_paired else None
        # A site whose noise no seed controls is known to the trials by its name alone.
        for trial, sums in self.trials.items():
            noisy = differing_sites(sums, _sums(self._trial(program, call, trial, generators)))
            sums.update({name: [] for name in noisy + opaque * self.simulations.is_paired if name in sums})
        choice = self.simulations.is_paired
        self.volatile = reach.changed_paths(before[choice], reach.leaves(choices[choice]))
        self.known.append(self._reach(program, call, run))

    def _reach(self, program: Program, call: Call, run: Terms) -> Reach:
        is_paired = self.simulations is not None and self.simulations.is_paired
        return Reach.of(self._roots(program, call, run, is_paired), self.volatile)

    def _roots(self, program: Program, call: Call, run: Terms, is_paired: bool) -> dict[str, Any]:
        """What decides the simulations, beyond that which the trials compare."""
        opaque = {name: visit.base for name, (visit, _) in run.items() if not has_log_prob(visit)}
        roots: dict[str, Any] = {}
        for name, site in opaque.items():
            if isinstance(site, Simulated):
                roots[f"site {name}"] = site.fn
                roots |= {
                    f"site {name} {index}": param
                    for index, param in enumerate(site.params)
                    if not isinstance(param, Tensor)
                }
        if is_paired or not opaque or not all(isinstance(site, Simulated) for site in opaque.values()):
            # In lists, so that they count as data: a model may hold its own.
            roots["model"] = [program.model.function]
            roots |= {f"param {name}": value for name, value in pyro.get_param_store().items()}
            owners = {entry[0].split("[")[0] for entry in unread(program, call)}
            roots |= {f"argument {name}": [call.values[name]] for name in sorted(owners)}
        return roots

    @contextmanager
    def _simulator(self, program: Program, call: Call, names: list[str]) -> Iterator[Draw]:
        """Plain runs of the model from its prior, which do not depend on how it is batched."""
        with _plainly(program, call) as instance:
            leaves = self._leaves(program, call, self.simulated_on)

            def draw(index: int) -> Values:
                own = {name: x.clone() if isinstance(x, Tensor) else x for name, x in leaves.items()}
                fresh = replace(instance, leaves=own)  # a model may write into its arguments
                try:
                    visits = fresh.run_with(Forward(fresh, self.held[index % len(self.held)]))
                except Exception:
                    return {}
                return {name: visits[name].value for name in names if name in visits}

            if (
                not program.structure.simulated.keys() <= set(program.structure.observed)
                or not program.structure.simulated
            ):
                with seeded(0, program.model.generators(call)):
                    draw(0)  # a site with no data spends random numbers on finding its shape, once
            yield draw

    def _trial(self, program: Program, call: Call, trial: str, generators: list[Any]) -> Terms:
        with seeded(0, generators):
            return self._run(program, call, trial, PATTERNS[trial])

    def _run(
        self, program: Program, call: Call, trial: str, pattern: Pattern, counts_all: bool = False
    ) -> Terms:
        """Empty if the model does not run on these arguments."""
        held = self.held[list(PATTERNS).index(trial) % len(self.held)]
        try:
            with _plainly(program, call) as instance:
                instance = replace(instance, leaves=self._leaves(program, call, trial))
                visits = instance.run_with(
                    MadeUp(instance, program, self.observed, pattern, held, counts_all)
                )
                return {
                    name: (visit, density_or_stand_in(visit, self.simulates))
                    for name, visit in visits.items()
                    if visit.kind is not Kind.DETERMINISTIC or (visit.is_scored and visit.log_prob().any())
                }
        except Exception:
            return {}

    def _leaves(self, program: Program, call: Call, trial: str) -> dict[str, Any]:
        structure = program.structure
        labels = {
            name: (axis.length, first) for axis in structure.axes for name, first in axis.labels.items()
        }
        leaves = {name: value for name, value in self.numbers.items() if name in _scalar_inputs(program)}
        resized = {
            now: then
            for name in self.arrays.keys() & call.arrays.keys()
            for now, then in zip(call.arrays[name].shape, self.arrays[name], strict=False)
        }
        for name in [*call.arrays, *(name for name in call.numbers if name in self.arrays)]:
            like = call.leaf(name)
            shape = self.arrays.get(name, [resized.get(size, size) for size in like.shape])
            if trial == EXAMPLE and name in self.example:
                leaves[name] = self.example[name].to(like.dtype, copy=True)
            elif trial == SCALED and name in self.ranges:
                leaves[name] = made_up.scaled_argument(shape, like, *self.ranges[name])
            else:
                is_mask = name in structure.mask_arguments
                leaves[name] = made_up.argument(
                    shape, like, labels.get(name), is_mask, PATTERNS[trial].signed
                )
        return leaves


def unread(program: Program, call: Call) -> tuple[Any, ...]:
    """The parts of a call that count as the model: strings, `None`s, switches and other objects.

    Calls that share them get the same answer from `changed_sites`.
    """
    read = {*call.arrays, *call.labels, *program.structure.data, *_scalar_inputs(program)}
    return tuple(entry for entry in call.key if entry[0] not in read)


def _platform() -> str:
    """Elsewhere the same source has other instructions, and arrays are rounded otherwise."""
    return f"{sys.version_info[:2]} {platform.machine()} {np.__version__} {random_streams()}"


def _scalar_inputs(program: Program) -> set[str]:
    structure = program.structure
    return {*structure.covariates, *(name for axis in structure.axes for name in axis.counts)}


@contextmanager
def _plainly(program: Program, call: Call) -> Iterator[Instance]:
    model = Model(program.model.function, program.model.device)  # it remembers nothing of earlier runs
    with torch.no_grad(), model.isolated(), warnings.catch_warnings(action="ignore"):
        yield Instance(model, program.structure, call)


def _generators(program: Program, call: Call) -> list[Any]:
    return program.model.generators(call) if program.structure.no_density else []


def _made_up_run(runs: dict[str, Terms]) -> Terms:
    """One whose closures hold none of the data, if there is one."""
    return runs[min(runs, key=lambda trial: (trial == EXAMPLE, trial == SCALED))]


def _sums(run: Terms) -> Sums:
    return {
        name: [finite_sum(terms), 0.0 if visit.kind is Kind.FACTOR else finite_sum(visit.value)]
        for name, (visit, terms) in run.items()
    }


def finite_sum(terms: Tensor) -> float:
    return float(terms.double().nan_to_num(0, 0, 0).sum())


def differing_sites(before: Sums, now: Sums) -> list[str]:
    return [
        name
        for name in before | now
        if name not in before
        or name not in now
        or not all(
            math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4)
            for a, b in zip(before[name], now[name], strict=False)
        )
    ]
