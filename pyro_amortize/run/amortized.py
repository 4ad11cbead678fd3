"""`Amortized`, which stands where `MCMC` stood."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.infer.mcmc.util import select_samples
from torch import Tensor

from pyro_amortize.arguments import Arguments
from pyro_amortize.devices import one_torch_thread
from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.guides.guide import Guide
from pyro_amortize.internals import exclusive
from pyro_amortize.program.layout import take
from pyro_amortize.randomness import seeded
from pyro_amortize.results import tables
from pyro_amortize.results.groups import Wanted, to_arviz
from pyro_amortize.results.mode import find_modes
from pyro_amortize.results.predictions import predict
from pyro_amortize.results.relabelling import relabelled, swapping_sites
from pyro_amortize.results.replaying import deterministic_values
from pyro_amortize.results.run import Run, chosen
from pyro_amortize.results.statistics import mixing, summary_table
from pyro_amortize.results.store import open_store
from pyro_amortize.results.verdicts import describe_checks, describe_failure
from pyro_amortize.run.driver import Driver, Given
from pyro_amortize.run.inputs import Inputs
from pyro_amortize.run.streaming import run_streamed
from pyro_amortize.settings import Settings

# MCMC's keywords that have no meaning here, and why. Each is accepted at MCMC's own default.
_ONLY_FOR_MCMC = {
    "initial_params": "the draws start from the guide or from a search for modes, and not from one point",
    "hook_fn": "the draws are made in batches, so there is no step at which to call it. Read get_samples()",
    "mp_context": "the chains run together in one process. Use n_jobs= to spread data sets over workers",
    "transforms": "each site's transform follows from its support. Reparameterise it with poutine.reparam",
    "disable_validation": "Pyro's validation cannot run in batches. The data are always checked first",
}


class Amortized:
    """Posterior draws from an amortized guide, checked against the model and corrected where they fall short.

    >>> mcmc = pa.Amortized(pa.FlowGuide(model), num_samples=1000)  # doctest: +SKIP
    >>> mcmc.run(x, y)  # doctest: +SKIP

    Args:
        guide: A Pyro model, or one of the package's guides. A model is answered at once, and a guide is
            trained for it when that pays. An untrained guide is trained by the first run.
        num_samples: Draws for each chain.
        warmup_steps: For the HMC chains of those data sets that need them.
        num_chains: The draws are returned as this many chains. ArviZ's R-hat needs two or more.
        disable_progbar: Hides the progress bars.
        refine: With False the guide's own draws are returned, and the density only judges them.
        check: With False the model is treated as having no likelihood. A list of latent or deterministic
            sites limits the verdict to those, for a model whose other latents the data cannot tell apart.
        solver_steps: For guides that take steps.
        fit_options: Keywords for `guide.fit`, when a run has to train first.
        model: Another target with the same sites: a new prior, or other closed-over data. With no guide,
            set `mcmc.model` after a run: the next one reweighs those draws, and fits afresh if that fails.
        tilt: A function from one draw, {site: value}, to a log weight. The target is the posterior times
            exp(tilt), so minus infinity rules a draw out.
        guidance: "uncorrected" only adds the tilt's gradient to a diffusion's score. Its draws are biased.
        guidance_strength: The factor on that gradient.
        local_sites: Whether a composed guide draws its groups' own sites: by default, up to 10 million draws.
        seed: Makes each run repeatable, and leaves the global random state alone.
        n_jobs: Workers for `run_many`, as in joblib. A seed gives the same draws for any number of them.
        compile: Whether the density runs as machine code: with "auto" unless a few runs of the model will do.
            With False, torch's own operations run it.
        budget: The CPU seconds that one data set may take before it is given up as failed. By default chains
            go on for as long as they are on course to pass.
        target_accept_prob: As for NUTS: the least rate of acceptance that HMC is tuned to.
        save_params: The latent sites to report, as in `MCMC`. By default all are.
        learn_params: Whether each run first fits the model's `pyro.param`s and `nn.Parameter`s, by marginal
            likelihood. They keep those values, and the posterior takes them as known.
        mcmc_options: `MCMC`'s other keywords have no meaning here, and each gets an error that says why.
    """

    def __init__(
        self,
        guide: Guide | Callable[..., Any],
        num_samples: int = 1000,
        warmup_steps: int | None = None,
        *,
        num_chains: int = 1,
        disable_progbar: bool = False,
        refine: bool = True,
        check: bool | Sequence[str] = True,
        solver_steps: int | None = None,
        fit_options: Mapping[str, Any] | None = None,
        model: Callable[..., Any] | None = None,
        tilt: Callable[[dict[str, Tensor]], Tensor] | None = None,
        guidance: str = "corrected",
        guidance_strength: float = 1.0,
        local_sites: bool | None = None,
        seed: int | None = None,
        n_jobs: int | None = None,
        compile: bool | str = "auto",
        budget: float | None = None,
        save_params: Sequence[str] | None = None,
        target_accept_prob: float | None = None,
        learn_params: bool = False,
        **mcmc_options: Any,
    ) -> None:
        for name, value in mcmc_options.items():
            if name not in _ONLY_FOR_MCMC:
                raise TypeError(f"Amortized got an unexpected keyword argument {name!r}.")
            if value is not None and (name != "disable_validation" or not value):
                raise TypeError(f"Amortized does not take MCMC's {name}=, because {_ONLY_FOR_MCMC[name]}.")
        if isinstance(guide, MCMCKernel):
            raise TypeError("Amortized takes the model itself, or a guide, where MCMC takes a kernel.")
        self._driver = Driver(guide)  # type: ignore[arg-type]
        counts = {
            "num_samples": num_samples,
            "num_chains": num_chains,
            "solver_steps": 1 if solver_steps is None else solver_steps,
        }
        for name, count in counts.items():
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}.")
        if warmup_steps is not None and warmup_steps < 0:
            raise ValueError(f"warmup_steps must not be negative, and is {warmup_steps!r}.")
        if compile not in ("auto", True, False):
            raise ValueError(f'compile must be "auto", True or False, not {compile!r}.')
        if budget is not None and not budget > 0:
            raise ValueError(f"budget must be a positive number of seconds, not {budget!r}.")
        if target_accept_prob is not None and not 0 < target_accept_prob < 1:
            raise ValueError(f"target_accept_prob must lie between 0 and 1, not {target_accept_prob!r}.")
        if isinstance(check, Iterable):
            check = [check] if isinstance(check, str) else list(check)
            if not check:
                raise ValueError("check= names no site. Pass True to check all of them, or False for none.")
        self.target_accept_prob, self.learn_params = target_accept_prob, learn_params
        self.tilt, self.guidance, self.guidance_strength = tilt, guidance, guidance_strength
        self.local_sites = local_sites
        self.save_params = [save_params] if isinstance(save_params, str) else save_params
        self.num_samples, self.num_chains, self.warmup_steps = int(num_samples), int(num_chains), warmup_steps
        self.disable_progbar, self.refine, self.check = disable_progbar, refine, check
        self.solver_steps, self.model, self.seed = solver_steps, model, None if seed is None else int(seed)
        self.n_jobs, self.compile, self.budget = n_jobs, compile, budget
        self.fit_options = dict(fit_options or {})
        self._last: Run | None = None
        self._driver.chooser.require_usable(self._settings())

    @property
    def guide(self) -> Any:
        """The guide that was given, or the one that has been trained for the model so far, if any."""
        return self._driver.chooser.guide

    def run(self, /, *args: Any, **kwargs: Any) -> None:
        """Fit one data set, given as the model's arguments."""
        self._keep(self._driver.run(Given([Arguments(*args, **kwargs)], many=False), self._settings()))

    def run_many(
        self,
        datasets: Iterable[Any] | Mapping[Any, Any],
        *,
        errors: Literal["raise", "skip"] = "raise",
        keep_draws: bool = True,
        store: str | Path | None = None,
    ) -> None:
        """Fit many data sets in batches. Results get a `dataset` dimension.

        Args:
            datasets: Each is a tuple of the model's arguments, or `pa.Arguments`. The keys of a mapping,
                such as `pa.split` gives, label them. Of a pandas `groupby`, each frame is the one argument.
            errors: With "skip", a bad data set gets NaN draws and the verdict "error", and the rest go on.
            keep_draws: With False only the table and the checks are kept, so any number of data sets fit.
            store: A folder to which the draws go as a Zarr store, and not to memory. The same call goes on
                where a killed run stopped.
        """
        if errors not in ("raise", "skip"):
            raise ValueError(f'errors must be "raise" or "skip", not {errors!r}.')
        if self.learn_params and (store is not None or not keep_draws):
            raise ValueError(
                "learn_params=True needs all the draws in memory, so it takes no store= or keep_draws=."
            )
        if store is not None and not keep_draws:
            raise ValueError("store= saves the draws, and keep_draws=False drops them. Choose one.")
        inputs, settings, skips = Inputs.of(datasets), self._settings(), errors == "skip"
        if keep_draws and store is None:
            self._keep(self._driver.run(Given(list(inputs.datasets), True, skips, inputs.labels), settings))
        else:
            self._keep(run_streamed(self._driver, inputs, settings, skips, store))

    def __getitem__(self, label: Any) -> "Amortized":
        """One data set's result after `run_many`, by its label or else its position, as if from `run`."""
        one = copy.copy(self)
        one._last = last_run(self).select(label)
        return one

    __iter__ = None  # or Python would iterate by position, whatever the labels

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False, *, relabel: bool = False
    ) -> dict[str, Tensor]:
        """The draws by site, as from `MCMC`; after `run_many`, of shape (draw, dataset, *site).

        As after NUTS, enumerated sites are left out, unless `save_params` names them. So are other discrete
        sites in a plate that were summed out. Their draws are in `to_arviz().posterior`.

        With `relabel`, the components of a mixture have the same labels in every draw.
        """
        last = self._labelled(relabel)
        samples = last.samples()
        if last.sites is None:
            sites = (item for part in last.parts for item in part.data.layout.sites.items())
            labels = {name for name, site in sites if site.is_label}
            samples = {name: value for name, value in samples.items() if name not in labels}
        by_chain = last.by_chain(samples)
        if group_by_chain:
            return select_samples(by_chain, num_samples, True)
        # Pyro's own pooling of chains fails on a site of size 0.
        pooled = {name: value.flatten(0, 1)[None] for name, value in by_chain.items()}
        return {name: value[0] for name, value in select_samples(pooled, num_samples, True).items()}

    @exclusive()
    def table(
        self,
        prob: float = 0.9,
        *,
        var_names: Sequence[str] | None = None,
        above: float | None = None,
        relabel: bool = False,
    ) -> pd.DataFrame:
        """A row for each parameter, indexed after `run_many` by (dataset, parameter).

        The columns are the posterior's `mean` and `sd`, the `lower` and `upper` ends of its central interval,
        the parameter's `ess`, the Monte Carlo error of its mean as `mcse`, and the data set's `verdict` and
        `outlier_p`. Where a mixture's labels swap, a column `note` says so.

        Args:
            prob: The intervals' probability.
            var_names: The latent or deterministic sites to show. By default all, but for deterministic sites
                with a value for each point of the data.
            above: Adds the column `p_above`, the probability of a greater value.
            relabel: Gives the components of a mixture the same labels in every draw.
        """
        last = self._labelled(relabel)
        sites = tables.known_sites(last, var_names)
        return tables.table(last, prob, sites, above, [] if relabel else swapping_sites(last))

    @exclusive()
    def summary(
        self, prob: float = 0.9, *, var_names: Sequence[str] | None = None, relabel: bool = False
    ) -> None:
        """Print a screenful of `MCMC`'s table, and the checks. The options are those of `table`.

        After `run_many` it prints a short overview, which names the failed and the atypical data sets.
        """
        last = self._labelled(relabel)
        sites = tables.known_sites(last, var_names)
        if last.many:
            print(tables.overview(last, sites))
        else:
            (part,) = last.require_draws()
            drawn = (
                last.samples()
                if sites is None
                else chosen(part.values, sites) | deterministic_values(part, sites)
            )
            print(summary_table(last.by_chain(drawn), prob, sites is not None))
        if not relabel and (swapping := swapping_sites(last)):
            print(f"The labels of {swapping} swap between draws, so rows mix components. Use relabel=True.")
        print(f"{last.note}\n" * bool(last.note) + describe_checks(last))

    @exclusive()
    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model at new inputs, given as its arguments, once for each draw.

        Returns an `xarray.Dataset` of the observed and the deterministic sites, with the dimensions (chain,
        draw, ...), and after `run_many` also `dataset`. A plate names its dimension, and a pandas argument's
        index labels it.

        Members of a plate of latents are known by their position. Those beyond the fitted ones, and further
        steps of a latent series, are drawn given their hyperparameters. Observed values may be left out. If
        the model reads its own past, the values that you give are kept, and those that are NaN are forecast.

        >>> mcmc.predict(torch.linspace(-3, 3, 7))["y"].mean(("chain", "draw"))  # doctest: +SKIP
        """
        with one_torch_thread(), seeded(None if self.seed is None else self.seed + 2):
            return predict(last_run(self), Arguments(*args, **kwargs))

    def diagnostics(self) -> dict[str, Any]:
        """The checks under their own names, and each site's `n_eff` and `r_hat`, as from `MCMC`.

        A site that has a check's name gains a "_". A run that kept no draws gives the checks alone.
        """
        last = last_run(self)
        found = {name: row.copy() if last.many else row.tolist()[0] for name, row in last.checks.items()}
        samples = last.by_chain(last.samples()) if last.parts else {}
        for site, draws in samples.items():
            name = site
            while name in found or (name != site and name in samples):
                name += "_"
            found[name] = mixing(draws)
        return found

    @exclusive()
    def mode(self) -> dict[str, Tensor]:
        """The joint MAP in the model's own parameters; after `run_many`, one row for each data set.

        For a model with no density it is the mode of the guide's, which nothing has checked.
        """
        if self.tilt is not None:
            raise NotImplementedError(
                "mode() does not follow tilt=. Put the tilt in the model with pyro.factor."
            )
        last = last_run(self)
        has_own = last.require_draws()[0].program.structure.no_density and self.model is None
        is_usable = has_own and self.guide and not self._driver.chooser.serves_any_size
        modes = chosen(find_modes(last, self.guide.trained.amortizer if is_usable else None), last.sites)
        return modes if last.many else take(modes, 0)

    @exclusive()
    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Any] | None = None,
        log_likelihood: bool | None = None,
        posterior_predictive: bool = False,
        prior: bool = False,
    ) -> Any:
        """The result in the installed ArviZ's own container, with the verdicts in its `checks` group.

        After a run with `store=`, the draws are read from there as they are used, and there are no options.

        Args:
            dims: Names for a site's dimensions. By default a plate's name is its dimension's.
            coords: Labels for a dimension, `dataset` included.
            log_likelihood: Whether to add it pointwise, and `log_prior` with it. By default they are added
                after `run`, if the model has a density.
            posterior_predictive: Whether to simulate data from each draw.
            prior: Whether to add the `prior` and `prior_predictive` groups.
        """
        last = last_run(self)
        if last.store:
            if dims or coords or log_likelihood or posterior_predictive or prior:
                raise ValueError(
                    "After a run with store=, to_arviz takes no options: the data were not kept."
                )
            return open_store(last.store)
        has_likelihood = bool(self.check) and not last.require_draws()[0].program.structure.no_density
        if log_likelihood is None:
            log_likelihood = not last.many and has_likelihood and last.is_whole
        with seeded(None if self.seed is None else self.seed + 1):
            return to_arviz(last, Wanted(log_likelihood, posterior_predictive, prior), dims, coords, {})

    @exclusive()
    def _labelled(self, relabel: bool) -> Run:
        return relabelled(last_run(self)) if relabel else last_run(self)

    def _settings(self) -> Settings:
        return Settings(**{option.name: getattr(self, option.name) for option in fields(Settings)})

    def _keep(self, run: Run) -> None:
        self._last = run
        if run.interrupted:
            raise KeyboardInterrupt(
                'The draws so far can be read. Those that were not done have the verdict "fail".'
            )
        if message := describe_failure(run):
            warnings.warn(message, PosteriorWarning, stacklevel=3)


def driver_of(amortized: Amortized) -> tuple[Driver, Settings]:
    """What answers an `Amortized`'s data sets, and its options as they now stand."""
    return amortized._driver, amortized._settings()


def last_run(amortized: Amortized) -> Run:
    """The outcome of the last `run` or `run_many`."""
    if amortized._last is None:
        raise RuntimeError("There are no draws yet. Call run or run_many first.")
    return amortized._last
