"""Test quantities that see all parameters and the data together, with no likelihood.

Each learns from the data sets before the one that it scores, never from those after. So under a right
posterior every rank is uniform given all earlier ones: the ranks are independent, which those from
cross-validation would not be. The first block of data sets is only learned from.

`pool` is `(datasets, 1 + draws, parameters)` with the truth first. Every step treats the truth and the draws
alike, which keeps them exchangeable.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pyro_amortize.diagnostics.reports import compress, nonzero
from pyro_amortize.diagnostics.uniformity import rank_first

MAX_DRAWS = 200
MAX_PARAMETERS = 64
_BLOCKS = 20


class JointTests(NamedTuple):
    """The truth's ranks under statistics of all latents together, and a classifier test's p-value."""

    ranks: dict[str, np.ndarray]
    p_classifier: float


def assess_jointly(pool: np.ndarray, summaries: np.ndarray, rng: np.random.Generator) -> JointTests:
    pool, summaries = compress(pool), compress(summaries)
    centre, scale = pool.mean(1, keepdims=True), pool.std(1, keepdims=True)
    scale = np.where(np.ptp(pool, axis=1, keepdims=True) > 0, scale, np.inf)  # Constants count for nothing.
    context = _with_one((summaries - summaries.mean(0)) / nonzero(summaries.std(0)))
    scores = _classifier_scores((pool - centre) / scale, context)
    ranks = {"TARP": rank_first(_distances(pool, scale, context), rng), "classifier": rank_first(scores, rng)}
    return JointTests(ranks, _betting_p_value(scores.astype(float)))


def _betting_p_value(scores: np.ndarray) -> float:
    """Stake softmax(score) on which member of each pool is the truth, at fair odds.

    Under a right posterior the wealth is a martingale of mean 1, so by Ville's inequality it ever reaches
    1 / p with chance at most p. Unlike a rank, this counts a data set by how sure the classifier is of it.
    The stake is split between four temperatures, since correlated features make the classifier too sure.
    """
    from scipy.special import log_softmax, logsumexp

    gains = [log_softmax(scores / heat, 1)[:, 0] + np.log(scores.shape[1]) for heat in (1, 2, 4, 8)]
    log_wealth = logsumexp(np.cumsum(gains, 1), 0) - np.log(len(gains))
    return float(np.exp(-max(log_wealth.max(), 0)))


def _distances(pool: np.ndarray, scale: np.ndarray, context: np.ndarray) -> np.ndarray:
    """Distances to a reference point (Lemos et al. 2023, "Sampling-based accuracy testing").

    The reference is a ridge regression's guess of the truth from the data. One that ignored the data would
    let the prior pass for the posterior.
    """
    distances = []
    for past, block in _blocks(len(pool)):
        inputs = context[past]
        gram = inputs.T @ inputs + np.eye(inputs.shape[1])
        reference = context[block] @ np.linalg.solve(gram, inputs.T @ pool[past, 0])
        distances.append(np.square((pool[block] - reference[:, None]) / scale[block]).sum(-1))
    return np.concatenate(distances)


def _classifier_scores(standard: np.ndarray, context: np.ndarray) -> np.ndarray:
    """Tell the truth from the draws, given the data (Yao and Domke 2023, "Discriminative calibration").

    The features are r_i r_j s_k, for r = (1, standardised parameters) and s = (1, summaries): errors of mean,
    variance and correlation, each constant or varying with the data. The classifier is a diagonal linear
    discriminant. Of n features of a kind about one is expected to matter, so each weight is shrunk by
    the chance sigmoid(t^2 / 2 - log n) that its feature does.
    """
    from scipy.special import expit

    terms = _with_one(standard.clip(-4, 4))
    rows, columns = (index[1:] for index in np.triu_indices(terms.shape[-1]))
    of_draws = terms[:, 1:].swapaxes(1, 2) @ terms[:, 1:] / (terms.shape[1] - 1)
    gaps = terms[:, 0, rows] * terms[:, 0, columns] - of_draws[:, rows, columns]
    candidates = len(rows) * np.r_[1, np.full(context.shape[1] - 1, context.shape[1] - 1)]

    scores = []
    for past, block in _blocks(len(terms)):
        total, squares = gaps[past].T @ context[past], nonzero((gaps[past] ** 2).T @ context[past] ** 2)
        weights = total / squares * expit(total**2 / squares / 2 - np.log(candidates))
        form = np.zeros_like(of_draws[block])
        form[:, rows, columns] = context[block] @ weights.T
        scores.append(_row_dots(terms[block] @ form, terms[block]))
    return np.concatenate(scores)


def _row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # Single precision absorbs a matrix product's rounding, which varies by row and would split ties.
    return (a * b).sum(-1).astype(np.float32)


def _blocks(count: int) -> Iterator[tuple[slice, slice]]:
    edges = np.linspace(0, count, _BLOCKS + 1).astype(int)
    for start, stop in pairwise(edges[1:]):
        yield slice(start), slice(start, stop)


def _with_one(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*values.shape[:-1], 1)), values], -1)
