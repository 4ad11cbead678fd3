"""Running tuned chains for as long as they are on course to pass."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.samplers.adaptation import LARGE_DIM, Chains, adapt_metric, adapt_step_size
from pyro_amortize.samplers.checks import check
from pyro_amortize.samplers.records import ChainRecord
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.starts import is_artefact
from pyro_amortize.samplers.tensors import indices, spaced

MIN_DRAWS = 1000  # that chains give, so that later steps can tell their groups apart
VAST_SD = 1e4  # failing chains that spread further than this, and go on spreading, will never settle
_FIRST_DRAWS = 2048  # over all of a data set's chains
# How many times longer a run would have to be.
_RETUNE_FROM, _RESTART_FROM, _HOPELESS_FROM = 1.8, 10.0, 25.0
_MAX_GROWTH = 3.0  # of a run between two looks
_MAX_RETUNINGS, _MAX_SETBACKS = 5, 4
_SETBACK_FACTORS = 1.5, 2.4  # on the forecast. The second means that a tripled run gained next to nothing.
_MAX_STEPS, _MAX_RANK = 512, 64
_GOOD_TIME, _MAX_LENGTHENING = 6.0, 4.0  # an autocorrelation time beyond which paths grow, by at most so much
_GOOD_LARGE_TIMES = 12.0, 48.0  # for the long and the short paths. A large model's slow scales gain little.


@dataclass(frozen=True)
class _History:
    """What earlier looks at the same data sets showed, each `(B, ...)`.

    Attributes:
        sd: Of the draws before the last tuning, or zero.
        shortfall: How many times longer that run would have had to be.
        needed: The transitions that this run was last expected to need.
        setbacks: How often that forecast has had to be raised by much.
    """

    sd: Tensor
    shortfall: Tensor
    needed: Tensor
    setbacks: Tensor
    retunings: int = 0

    def select(self, rows: Tensor) -> Self:
        return type(self)(
            self.sd[rows], self.shortfall[rows], self.needed[rows], self.setbacks[rows], self.retunings
        )


def run_chains(chains: Chains, num_draws: int) -> Result:
    """At least `MIN_DRAWS`, in the order of the chains.

    R-hat - 1 falls as one over the length, which tells how far a run has to go. One that is near goes on. One
    that is far, or has diverged, is tuned again on its own draws and starts afresh. It stops when that no
    longer helps, or when the forecast keeps growing.

    Chains that never enter a funnel's neck agree with each other, and a handful of divergences is the only
    sign. So a run with any passes only if its shorter steps found no wider posterior than the run before it.
    """
    num_draws, z = max(num_draws, MIN_DRAWS), chains.state.z
    first = max(num_draws, _FIRST_DRAWS // (1 + chains.target.is_slow))
    unknown = torch.full_like(z[:, 0, 0], math.inf)
    history = _History(torch.zeros_like(z[:, 0]), unknown, unknown, torch.zeros_like(unknown))
    return _run(
        ChainRecord(chains, first // 2 + num_draws // 2),
        max(math.ceil(first / z.shape[1]), 16),
        num_draws,
        history,
    )


def _run(record: ChainRecord, length: int, num_draws: int, history: _History) -> Result:
    record = _near_goal(record.extended(length) if record.length else _warm_run(record, length))
    length = record.length
    chains, (draws, by_draw, found) = record.chains, record.summary(num_draws)
    has_diverged = found.get("divergences", torch.zeros_like(history.needed)) > 0
    widening = (
        (found["sd"] / history.sd).log().nan_to_num(math.inf, math.inf).where(has_diverged[:, None], 0.0)
    )
    result = check(draws, chains.kernel.name, "none", found | {"widening": widening})
    result.sample_stats |= by_draw
    if result.passed.all():
        return result

    ess = found["chain_ess"].amin(1)
    shortfall = _shortfall(found["r_hat"]).fmax(CRITERIA.min_ess / ess)
    needed, is_open = length * shortfall, ~result.passed & ~found["is_separate"].any(1)
    is_open &= found["log_p"].isfinite().any(1) & ~_is_lost(result, chains, found["sd"], history)
    setbacks = history.setbacks + sum(needed > factor * history.needed for factor in _SETBACK_FACTORS)
    may_gain = (shortfall < 0.7 * history.shortfall) | (history.retunings < 2)
    has_diverged &= result.has_failed("divergences", "widening")
    wants_restart = ((shortfall > _RESTART_FROM) & may_gain) | (shortfall < 1)
    wants_restart |= has_diverged & ((shortfall < _HOPELESS_FROM) | may_gain)
    restarts = is_open & wants_restart & (history.retunings < _MAX_RETUNINGS)
    goes_on = is_open & ~restarts & ~has_diverged & (shortfall >= 1)
    goes_on &= (shortfall < _HOPELESS_FROM) & (setbacks < _MAX_SETBACKS)

    with chains.target.meter.until_stopped():
        if len(rows := indices(goes_on)):
            own, growth = record if goes_on.all() else record.select(rows), float(shortfall[rows].median())
            if (
                history.needed.isinf().all() and growth > _RETUNE_FROM
            ):  # its draws are sound, so they are kept
                own, growth = replace(own, chains=_retuned(own, ess[rows], False), window=()), growth**0.75
            longer = _longer(length, growth)
            later = replace(history, needed=needed, setbacks=setbacks).select(rows)
            result.overwrite(rows, _run(own, longer, num_draws, later))
        if len(rows := indices(restarts)):
            later = _History(found["sd"], shortfall, math.inf + needed, setbacks, history.retunings + 1)
            longer = math.ceil(length * (1.5 if shortfall[rows].median() > 1 else 1))
            tuned = _retuned(record.select(rows), ess[rows], bool(has_diverged[rows].any()))
            result.overwrite(
                rows, _run(ChainRecord(tuned, record.wanted), longer, num_draws, later.select(rows))
            )
    return result


def _shortfall(r_hat: Tensor) -> Tensor:
    """`(B,)`: how many times longer a run would have to be for these R-hats `(B, k)` to pass."""
    return (r_hat.amax(1) - 1) / (CRITERIA.max_r_hat - 1)


def _longer(length: int, shortfall: float) -> int:
    """The length at which to look again."""
    return math.ceil(length * min(max(1.05 * shortfall, 1.2), _MAX_GROWTH))


def _warm_run(empty: ChainRecord, length: int, tries: int = 3) -> ChainRecord:
    """It begins again if a chain arrived late. R-hat tames a few far draws, and the moments would not."""
    record = empty.extended(length)
    is_again = tries > 1 and record.began_cold
    return _warm_run(ChainRecord(record.chains, empty.wanted), length, tries - 1) if is_again else record


def _near_goal(record: ChainRecord, tries: int = 3) -> ChainRecord:
    """Go on while R-hat is a little too high. It is at hand, and a summary of many coordinates is not."""
    for _ in range(tries * (record.chains.target.dim >= LARGE_DIM)):
        shortfall = _shortfall(record.r_hat())
        if record.has_diverged or not 1 < shortfall.median() <= shortfall.max() < _RETUNE_FROM:
            break
        record = record.extended(_longer(record.length, float(shortfall.median())))
    return record


def _retuned(record: ChainRecord, ess: Tensor, has_diverged: bool) -> Chains:
    chains, window = record.chains, list(record.window)
    chains = replace(chains, max_steps=min(2 * chains.max_steps, _MAX_STEPS))
    if has_diverged:
        kernel = replace(chains.kernel, acceptance=1 - (1 - chains.kernel.acceptance) / 3)  # type: ignore[type-var]
        chains = replace(chains, kernel=kernel, step_size=0.7 * chains.step_size)
    if chains.kernel.uses_gradient:
        # A path covers a distance that grows with its length, and random steps only with their root.
        time = record.length * chains.state.z.shape[1] / ess[:, None]
        good = time.new_tensor(_GOOD_LARGE_TIMES if chains.target.dim >= LARGE_DIM else [_GOOD_TIME] * 2)
        factor = (time / good).sqrt().nan_to_num(1.0).clamp(1, 2)
        chains = replace(chains, lengthening=(chains.lengthening * factor).clamp_max(_MAX_LENGTHENING))
    chains = adapt_metric(chains, window, _MAX_RANK, recentre=chains.jumps is None)
    return adapt_step_size(chains, max(record.length // 12, 10))[0]


def _is_lost(result: Result, chains: Chains, sd: Tensor, history: _History) -> Tensor:
    """Whether each data set's chains have gone where longer runs cannot help. A failure then says so."""
    if not history.retunings:
        return torch.zeros_like(result.passed)
    is_bounded = (sd < (1.5 * history.sd).clamp_min(VAST_SD)) | result.passed[:, None]
    result.require(is_bounded, "drift")
    is_noisy = is_artefact(chains.target, spaced(result.draws, 32)).any(1) & is_bounded.all(1)
    result.require(~is_noisy | result.passed, "noisy_tail", str(sd.dtype).removeprefix("torch."))
    return result.has_failed("drift", "noisy_tail")
