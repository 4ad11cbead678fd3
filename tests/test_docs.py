"""The manual's `python` blocks run, each page going on from those of the tutorial.

Blocks marked `py` need a cluster or a launcher, and are only compiled.
"""

import copy
import re
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import pyro
import pytest

from pyro_amortize import LearnedLikelihood, ModelClassifier, PosteriorWarning
from pyro_amortize.guides.guide import Guide

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [*sorted(set(DOCS.glob("*.md")) - {DOCS / "index.md"}), DOCS.parent / "README.md"]


@contextmanager
def short_training(**limits):
    """The pages' own calls, with limits added."""
    with ExitStack() as stack:
        for kind in (Guide, LearnedLikelihood, ModelClassifier):
            stack.enter_context(mock.patch.object(kind, "fit", partialmethod(kind.fit, **limits)))
        yield


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def running_example():
    names = {}
    pyro.set_rng_seed(0)
    with short_training(max_steps=30), pytest.warns(PosteriorWarning, match="refine=False"):
        exec("\n".join(blocks(DOCS / "index.md")), names)
    return names


@pytest.mark.filterwarnings("ignore::pyro_amortize.errors.PosteriorWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, running_example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = running_example | {"mcmc": copy.copy(running_example["mcmc"])}
    with short_training(max_steps=5, max_seconds=2):
        for block in blocks(page):
            exec(compile(block, page.name, "exec"), names)
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    plt.close("all")
