"""Released files give what their own release recorded: densities, or else draws."""

import json
import math
import platform
import shutil
import tarfile
import warnings
from pathlib import Path

import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.guides.saving import KIND, VERSION
from pyro_amortize.io.files import read_tensors, write_tensors
from tests import released
from tests.helpers import assert_near, line, normal_mean, ran

SAVED = Path(__file__).parent / "saved"
FILES = sorted(path.with_suffix(".safetensors") for path in SAVED.rglob("*.json"))
pytestmark = pytest.mark.filterwarnings("ignore::pyro_amortize.errors.PosteriorWarning")
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: "/".join(path.parts[-2:]))


def assert_as_recorded(file, path):
    model, args = released.KINDS.get(path.stem, released.FAMILIES)
    recorded = json.loads(path.with_suffix(".json").read_text())
    guide = pa.load(file, model)
    with warnings.catch_warnings(action="error"):  # of a changed model
        posterior = guide.posterior(*args)
    if "log_prob" in recorded:
        found = posterior.log_prob(recorded["points"])
        assert torch.allclose(found.float(), torch.tensor(recorded["log_prob"]), atol=2e-3)
    for name, mean in recorded.get("mean", {}).items():
        assert_near(posterior.sample(4000, seed=0)[name], mean, recorded["sd"][name])
    for name, draws in recorded.get("draws", {}).items() if platform.machine() == "x86_64" else ():
        assert torch.allclose(posterior.sample(4, seed=0)[name], torch.tensor(draws), atol=1e-4)
    if "outlier_p" in recorded:
        checks = ran(guide, *args, num_samples=50, check=False).diagnostics()
        assert checks["outlier_p"] == pytest.approx(recorded["outlier_p"], abs=0.03)


@each_file
def test_a_released_guide_is_as_it_was_and_saves_again(path, tmp_path):
    assert_as_recorded(path, path)
    pa.load(path, print).save(tmp_path / "again")
    assert_as_recorded(tmp_path / "again", path)


@each_file
def test_the_record_notices_lost_weights(path, tmp_path):
    tensors, metadata, version = read_tensors(path, KIND, VERSION)
    blank = {name: value * 0 if name.endswith(".weight") else value for name, value in tensors.items()}
    write_tensors(tmp_path / "blank", blank, metadata, KIND, version)
    with pytest.raises(AssertionError):
        assert_as_recorded(tmp_path / "blank", path)


def test_a_released_classifier_is_as_it_was_and_saves_again(tmp_path):
    path = SAVED / "version-1" / "ModelClassifier.safetensors"
    pa.load(path, released.CANDIDATES).save(tmp_path / "again")
    for file in (path, tmp_path / "again"):
        found = pa.load(file, released.CANDIDATES).probabilities(released.Y)
        assert found["normal"] == pytest.approx(float(path.with_suffix(".record").read_text()), abs=1e-4)


def unpacked(version, tmp_path):
    with tarfile.open(SAVED / f"version-{version}" / "draws.zarr.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "draws.zarr"


def reopened(store, model=line, datasets=released.UNITS):
    many = pa.Amortized(model, 200, seed=0, disable_progbar=True)
    many.run_many(datasets, errors="skip", store=store)
    return many


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_store_of_draws_opens_whole_and_takes_more(version, tmp_path):
    store = unpacked(version, tmp_path)
    for datasets in (released.UNITS, released.UNITS | {"di": released.UNITS["ann"]}):
        many = reopened(store, datasets=datasets)
        assert many.table()["verdict"].tolist() == ["pass", "pass", "error", "pass"][: len(datasets)]
        means = many.to_arviz().posterior["slope"].mean(("chain", "draw")).values
        assert means[:3] == pytest.approx([0.867501, -0.217617, math.nan], abs=1e-5, nan_ok=True)


def test_a_released_store_refuses_a_change_that_its_hash_cannot_see(tmp_path):
    store = unpacked(1, tmp_path)
    with pytest.raises(ValueError, match="unlike the posterior of data set 'bo'"):
        reopened(store, lambda x, y: line(x, y + 3 * x * (len(x) == 6)))
    (store / "posterior/slope/c/0/0/0").unlink()
    with pytest.raises(ValueError, match="unlike the posterior of data set 'ann'"):
        reopened(store)


@pytest.mark.parametrize("version", [1, 2])
def test_released_simulations_still_know_their_model(version, tmp_path):
    folder = shutil.copytree(SAVED / f"version-{version}" / "claimed-simulations", tmp_path / "copy")
    before = pa.Simulator.read(folder)["y"]
    with pytest.raises(ValueError, match="another model"):
        pa.Simulator(normal_mean, (released.Y,)).write(folder, 210)
    pa.Simulator(released.trials, (released.Y,)).write(folder, 210)
    assert before.shape == (200, 10) and torch.equal(pa.Simulator.read(folder)["y"][:200], before)
