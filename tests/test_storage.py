import json
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from torch import nn

import pyro_amortize as pa
from pyro_amortize.guides.saving import KIND, VERSION
from pyro_amortize.io.files import read_tensors
from tests.helpers import assert_near, exact_slope, fitted, line, normal_mean, ran

X = torch.linspace(-1.3, 1.7, 10) + 0.012345
Y = 0.8 * X + torch.arange(10.0).sin()
FAMILIES = [pa.FlowGuide, pa.ScoreGuide, pa.FlowMatchingGuide, pa.ConsistencyGuide]
RELEASED = sorted((Path(__file__).parent / "saved").glob("version-*/*Guide*.safetensors"))


def outcome(guide):
    mcmc = ran(guide, X, Y, num_samples=50, solver_steps=4)
    checks = {name: value for name, value in mcmc.diagnostics().items() if name != "slope"}
    return json.dumps([mcmc.get_samples()["slope"].tolist(), checks])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("guide") / "guide.safetensors"
    fitted(line, X, Y).save(path)
    return path


def test_every_family_gives_the_same_draws_and_checks_in_a_new_process(tmp_path):
    expected = []
    for index, family in enumerate(FAMILIES):
        guide = fitted(line, X, Y, family=family, steps=6, guide={"gradients": family is pa.FlowGuide})
        guide.save(tmp_path / str(index))
        expected.append(outcome(guide))
    script = (
        "import sys, pyro_amortize as pa; from tests.test_storage import line, outcome\n"
        "for path in sys.argv[1:]: print(outcome(pa.load(path, line)))"
    )
    command = [sys.executable, "-c", script, *(tmp_path / str(index) for index in range(4))]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines() == expected


def test_loading_does_not_import_the_compiler():
    script = (
        "import sys, pyro_amortize as pa\n"
        "for path in sys.argv[1:]: pa.load(path, print)\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, *RELEASED], check=True)


def test_each_family_has_a_released_file():
    assert {path.stem for path in RELEASED} >= {family.__name__ for family in FAMILIES}


def test_released_simulations_still_open_whole():
    folder = Path(__file__).parent / "saved" / "version-1" / "simulations"
    stored = pa.Simulator.read(folder)
    assert stored["y"].shape == (200, 10)
    assert (stored["y"] - stored["slope"][:, None] * X).std() == pytest.approx(1, abs=0.05)
    assert "200 stored simulations" in fitted(line, X, Y, simulations=folder, steps=3).explain()


def test_a_file_holds_none_of_the_data(saved):
    values = torch.cat([tensor.flatten().double() for tensor in safetensors.torch.load_file(saved).values()])
    assert not torch.isin(torch.cat([X, Y]).double(), values).any()
    assert f"{X[3]:.5f}".encode() not in saved.read_bytes()


def whole_file(guide, path):
    guide.save(path)
    tensors, metadata, _ = read_tensors(path, KIND, VERSION)
    return {name: value.numpy().tobytes() for name, value in tensors.items()}, metadata | {"history": None}


def simulated_beside(y):
    study = {"y": y, "bias": 0.0}  # the simulator can reach the data, and does not read them

    def model():
        toss = pa.Simulated(
            lambda rng, p: rng.random(6) < p + study["bias"], pyro.sample("p", dist.Beta(1, 1))
        )
        pyro.sample("y", toss, obs=study["y"])

    return model, ()


def simulated_from_a_copy(y):
    logged = y.numpy() * 3 + 1

    def model(y):
        toss = pa.Simulated(lambda rng, p: rng.random(len(logged)) < p, pyro.sample("p", dist.Beta(1, 1)))
        pyro.sample("y", toss, obs=y)

    return model, (y,)


@pytest.mark.parametrize("called", [lambda y: (normal_mean, (y,)), simulated_beside, simulated_from_a_copy])
def test_a_file_is_the_same_whatever_the_examples_data(called, tmp_path):
    files = []
    for y in torch.tensor([[1.0, 0, 0, 1, 0, 0], [0, 1, 1, 1, 0, 1]]):
        model, args = called(y)
        files.append(whole_file(fitted(model, *args, steps=2, num_simulations=100), tmp_path / "guide"))
    assert files[0] == files[1]


def test_a_guide_of_one_density_keeps_no_checksum_of_its_data(tmp_path):
    def model(y):
        pyro.factor("fit", -(y - pyro.sample("mu", dist.Normal(0.0, 2.0))).square().sum() / 2)

    fitted(model, Y, steps=2).save(tmp_path / "guide")
    assert safetensors.torch.load_file(tmp_path / "guide")["coverage.checksum"].isnan()
    assert_near(ran(pa.load(tmp_path / "guide", model), Y).get_samples()["mu"], *exact_slope(1, Y))


def test_saving_a_released_guide_again_drops_its_hash(tmp_path):
    path = Path(__file__).parent / "saved" / "version-2" / "kinds" / "trials.safetensors"
    digest = read_tensors(path, KIND, VERSION)[1]["fingerprint"]["example"]
    pa.load(path, print).save(tmp_path / "again")
    assert digest and digest.encode() not in (tmp_path / "again").read_bytes()


def test_other_sites_are_refused(saved):
    with pytest.raises(pa.UnsupportedModelError, match=r"saved for the latent sites \['slope'\]"):
        pa.load(saved, lambda x, y: normal_mean(y)).posterior(X, Y)


@pytest.mark.parametrize("prior_sd, noise, site", [(0.3, 1.0, "slope"), (2.0, 1.5, "y")])
def test_a_changed_model_is_reported_and_still_answered_rightly(saved, prior_sd, noise, site):
    def changed(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, prior_sd))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    with pytest.warns(UserWarning, match=rf"changed .* \['{site}'\]"):
        draws = ran(pa.load(saved, changed), X, Y).get_samples()["slope"]
    precision = prior_sd**-2 + X.square().sum() / noise**2
    assert_near(draws, X @ Y / noise**2 / precision, precision.rsqrt())


@pytest.mark.filterwarnings("error")
def test_other_data_are_no_change_and_a_loaded_guide_saves_again(saved, tmp_path):
    pa.load(saved, line).save(tmp_path / "again")
    guide = pa.load(tmp_path / "again", line)
    assert "DeepSet" in guide.explain()
    guide.posterior(torch.randn(4), torch.randn(4))
    assert outcome(guide) == outcome(pa.load(saved, line))


def test_the_users_own_summary_is_loaded_into(tmp_path):
    def own(width=4):
        return nn.Sequential(nn.Flatten(), nn.Linear(20, width))

    guide = fitted(line, X, Y, guide={"summary": own()})
    guide.save(tmp_path / "guide")
    assert outcome(pa.load(tmp_path / "guide", line, summary=own())) == outcome(guide)
    with pytest.raises(ValueError, match="summary="):
        pa.load(tmp_path / "guide", line)
    with pytest.raises(ValueError, match="summary= differs"):
        pa.load(tmp_path / "guide", line, summary=own(5))


def rewritten(saved, path, edit):
    with safetensors.safe_open(saved, "pt") as file:
        label = json.loads(file.metadata()["pyro_amortize"])
    edit(label)
    safetensors.torch.save_file(
        safetensors.torch.load_file(saved), path, {"pyro_amortize": json.dumps(label)}
    )


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda saved, path: path.write_bytes(saved.read_bytes()[:-100]), "truncated"),
        (lambda saved, path: torch.save({"a": 1}, path), "foreign"),
        (lambda saved, path: rewritten(saved, path, lambda label: label.update(version=99)), "newer"),
        (
            lambda *paths: rewritten(
                *paths,
                lambda label: label["metadata"]["amortizer"]["fields"]["main"]["fields"].update(width=10**12),
            ),
            "size",
        ),
        (
            lambda *paths: rewritten(
                *paths,
                lambda label: label["metadata"]["amortizer"]["fields"]["main"]["fields"].update(width=99_999),
            ),
            "size",
        ),
    ],
)
def test_a_bad_file_says_what_is_wrong(saved, tmp_path, damage, message):
    damage(saved, tmp_path / "bad")
    with pytest.raises(ValueError, match=message):
        pa.load(tmp_path / "bad", line)
