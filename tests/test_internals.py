"""The private names of torch and Pyro still mean what the package assumes."""

import re
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS

import pyro_amortize as pa
from pyro_amortize import internals


def test_no_other_module_names_a_private_part_of_torch_or_pyro():
    private = re.compile(r"\b(torch|pyro|aten)(\.\w+)*\._[a-zA-Z]|from (torch|pyro)\S* import .*\b_[a-zA-Z]")
    assert private.search("torch._C") and private.search("from pyro.a import b, _c")
    sources = Path(pa.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]


def test_a_fresh_pyro_has_no_outer_plate_and_no_subsample_and_is_put_back():
    def inner():
        plate = pyro.plate("inner", 10, subsample_size=3)
        with plate as rows:
            return plate.dim, len(rows)

    with pyro.plate("outer", 2):
        with internals.fresh_pyro():
            assert inner() == (-1, 10)
            assert dist.Normal(0.0, -1.0).scale == -1
        assert inner() == (-2, 3)
    with pytest.raises(ValueError, match="scale"):
        dist.Normal(0.0, -1.0)


def test_tensors_and_operations():
    x, seen = torch.arange(4.0), []
    torch.vmap(lambda row: seen.append((internals.is_batched(row), internals.is_batched(x))) or row)(x)
    assert seen == [(True, False)]
    assert internals.is_view_of(x[1:], x) and not internals.is_view_of(x.clone(), x)
    assert internals.schema(torch.ops.aten.add_.Tensor).is_mutable
    assert internals.IS_ALL_TRUE(x >= 0) and not internals.IS_ALL_TRUE(x > 0)
    internals.foreach_lerp_([x], [x + 2], 0.5)
    assert internals.foreach_norm([x])[0] == pytest.approx(30**0.5)


def test_sites_and_distributions():
    def model():
        pyro.deterministic("twice", 2 * pyro.sample("a", dist.Normal(0.0, 1.0)))

    sites = poutine.trace(model).get_trace().nodes
    assert internals.is_deterministic(sites["twice"]) and not internals.is_deterministic(sites["a"])
    normal, mask = dist.Normal(torch.zeros(2), 1.0), torch.tensor([True, False])
    assert internals.mask_of(normal.mask(mask)) is mask
    internals.set_batch_shape(normal, torch.Size([3, 2]))
    assert normal.batch_shape == (3, 2)


def test_an_mcmc_keeps_its_arguments_and_divergences():
    kernel = NUTS(
        lambda scale: pyro.sample("a", dist.Normal(0.0, scale)), step_size=1e4, adapt_step_size=False
    )
    mcmc = MCMC(kernel, 3, 0, disable_progbar=True)
    assert internals.mcmc_record(mcmc) is None
    mcmc.run(scale=1.0)
    assert internals.mcmc_record(mcmc) == ((), {"scale": 1.0}, [[0, 1, 2]])
