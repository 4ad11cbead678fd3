import itertools
import math
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pyro_amortize.internals import EagerDispatchMode
from pyro_amortize.randomness import seeded
from pyro_amortize.training.loop import _as_good, _winsorise, train
from pyro_amortize.training.schedule import Plan
from pyro_amortize.training.weights import Weights, overwrite
from tests.helpers import RNG

PLAN = Plan(steps=200, learning_rate=0.1)


class Mean(nn.Module):
    """Its optimum is the mean of the data."""

    def __init__(self, size=1):
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(size))
        self.unused = nn.Parameter(torch.ones(1))
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        self.register_buffer("view", torch.zeros(1).expand(3))
        self.seen = []

    def loss(self, rng, batch, progress):
        if self.training:
            self.seen.append(progress)
        return (batch["y"] + 0.01 * torch.randn_like(batch["y"]) - self.loc * self.frozen).square()


def stream(mean=2.0, interrupt_at=None):
    for step in itertools.count():
        if step == interrupt_at:
            raise KeyboardInterrupt
        yield {"y": mean + 0.3 * torch.randn(64)}


def held_out(mean=2.0):
    return [{"y": mean + torch.linspace(-0.5, 0.5, 100)}]


@pytest.mark.parametrize("average", [None, 0.999])
def test_finds_the_optimum_under_no_grad(average):
    objective = Mean().eval()
    plan = replace(PLAN, average=average, weight_decay=1e-3, stage="flow")
    with torch.no_grad():
        outcome = train(RNG, objective, stream(), held_out(), plan)
    assert objective.loc.item() == pytest.approx(2, abs=0.03)
    assert objective.unused == objective.frozen == 1
    assert objective.seen == [step / 200 for step in range(200)]
    assert not objective.training and objective.loc.grad is None
    assert (len(outcome.history), outcome.history[-1].step, outcome.history[-1].stage) == (25, 200, "flow")
    assert (outcome.interrupted, outcome.skipped) == (False, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_updates_agree_with_torchs_clipping_and_optimiser(dtype):
    ours, theirs = Mean(5).to(dtype), Mean(5).to(dtype)
    weights = Weights(ours, replace(PLAN, weight_decay=0.1))
    optimiser = torch.optim.AdamW([theirs.loc], 0.1, betas=(0.9, 0.99), weight_decay=0.1)
    for step, size in enumerate([10, 0.01, 3, 0.1]):
        ours.loc.grad = size * torch.randn(5, dtype=dtype)
        theirs.loc.grad = ours.loc.grad.clone()
        weights.update(0.1, step)
        nn.utils.clip_grad_norm_([theirs.loc], 1.0)
        optimiser.step()
    torch.testing.assert_close(ours.loc, theirs.loc, atol=1e-5, rtol=0)


def test_a_seed_repeats_whatever_validation_draws():
    objectives = [Mean(), Mean()]
    for copies, objective in enumerate(objectives, 1):
        with seeded(1):
            train(RNG, objective, stream(), held_out() * copies, replace(PLAN, steps=25))
    assert objectives[0].loc == objectives[1].loc != 0


@pytest.mark.parametrize("validation_seconds", [0.1, 5.0])
def test_the_schedule_ends_inside_the_deadline(monkeypatch, validation_seconds):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    class Slow(Mean):
        def loss(self, rng, batch, progress):
            simulating = 2.0 * (len(self.seen) % 100 == 0)
            clock[0] += 0.1 + simulating if self.training else validation_seconds
            return super().loss(rng, batch, progress)

    objective = Slow()
    train(RNG, objective, stream(), held_out(), replace(PLAN, steps=10**6, deadline=60.0))
    assert 50 < clock[0] <= 60
    assert objective.seen == sorted(objective.seen) and objective.seen[-1] > 0.85
    assert objective.loc.item() == pytest.approx(2, abs=0.05)


def test_a_deadline_in_the_past_takes_no_step():
    objective = Mean()
    outcome = train(RNG, objective, stream(), held_out(), replace(PLAN, deadline=time.monotonic() - 1))
    assert [record.step for record in outcome.history] == [0] and objective.loc == 0


@pytest.mark.parametrize("patience", [None, 2])
def test_overfitting_keeps_the_best_weights(patience):
    objective = Mean()
    plan = replace(PLAN, learning_rate=0.03, patience=patience)
    outcome = train(RNG, objective, stream(mean=3.0), held_out(mean=1.0), plan)
    assert objective.loc.item() == pytest.approx(1, abs=0.15)
    assert (outcome.history[-1].step < 100) == (patience is not None)
    assert objective.seen[-1] > 0.9


def test_the_end_loses_only_to_a_clearly_better_checkpoint():
    best, noise = torch.randn(400), torch.randn(400)
    noise -= noise.mean()
    assert _as_good(best + noise + 0.05, best)
    assert not _as_good(best + noise + 0.2, best)
    assert not _as_good(best + math.inf, best)


@given(st.floats(), st.integers(3, 300))
def test_one_wild_example_cannot_dominate(wild, size):
    losses = torch.rand(size, dtype=torch.float64)
    losses[0] = wild
    assert 0 <= _winsorise(losses).mean() <= 1


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_bad_steps_are_skipped_and_many_raise(fault):
    class Faulty(Mean):
        def loss(self, rng, batch, progress):
            losses = super().loss(rng, batch, progress)
            if self.training and self.broken(len(self.seen)):
                return losses + (math.inf if fault == "loss" else (0 * self.loc).sqrt())
            return losses

    for broken in (lambda step: step % 5 == 0, lambda step: step > 150):
        objective = Faulty()
        objective.broken = broken
        if broken(5):
            assert train(RNG, objective, stream(), held_out(), PLAN).skipped == 40
        else:
            with pytest.raises(FloatingPointError, match="25 steps in a row"):
                train(RNG, objective, stream(), held_out(), PLAN)
        assert objective.loc.item() == pytest.approx(2, abs=0.05)


def test_ctrl_c_restores_the_best_weights():
    objective = Mean()
    outcome = train(
        RNG, objective, stream(3.0, interrupt_at=100), held_out(1.0), replace(PLAN, learning_rate=0.03)
    )
    assert outcome.interrupted and outcome.history[-1].step == 96
    assert objective.loc.item() == pytest.approx(1, abs=0.15)


def test_resuming_gives_the_weights_of_an_unbroken_run(tmp_path):
    class Exact(Mean):
        def loss(self, rng, batch, progress):
            return (batch["y"] - self.loc).square()

    plan = replace(PLAN, steps=50, learning_rate=0.02, average=0.9)
    whole, resumed, finished = Exact(), Exact(), Exact()
    expected = train(RNG, whole, itertools.cycle(held_out()), held_out(), plan)
    plan = replace(plan, checkpoint=tmp_path / "new" / "checkpoint")
    with pytest.raises(ValueError, match="ran out after 21 steps"):
        train(RNG, Exact(), iter(held_out() * 21), held_out(), plan)
    outcome = train(RNG, resumed, iter(held_out() * 30), held_out(), plan)
    assert [record.loss for record in outcome.history] == [record.loss for record in expected.history]
    assert train(RNG, finished, iter([]), held_out(), plan) == outcome
    assert whole.loc == resumed.loc == finished.loc
    with pytest.raises(ValueError, match="its steps is 50, not 60"):
        train(RNG, Exact(), stream(), held_out(), replace(plan, steps=60))
    with pytest.raises(ValueError, match="networks differ at loc"):
        train(RNG, Exact(2), stream(), held_out(), plan)


def test_bad_input():
    for name, value in {"steps": 0, "learning_rate": math.nan, "average": 1.0, "patience": 0}.items():
        with pytest.raises(ValueError, match=name):
            replace(PLAN, **{name: value})
    with pytest.raises(ValueError, match="no parameter"):
        train(RNG, Mean().requires_grad_(False), stream(), held_out(), PLAN)
    with pytest.raises(ValueError, match="validation batch"):
        train(RNG, Mean(), stream(), [], PLAN)
    with pytest.raises(FloatingPointError, match="never finite"):
        train(RNG, Mean(), stream(), held_out(math.nan), replace(PLAN, steps=5))


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 2, bias=False)

    def loss(self, rng, batch, progress):
        return (self.line(batch) - batch[:, :2] + batch[:, 2:4]).square().sum(1)


def test_rotated_steps_solve_a_collinear_fit_that_plain_ones_do_not():
    def final_loss(soap):
        with seeded(0):
            mixing = torch.tensor([10.0] + [0.3] * 7)[:, None] * torch.linalg.qr(torch.randn(8, 8)).Q
            batches = (torch.randn(256, 8) @ mixing for _ in itertools.count())
            plan = replace(PLAN, steps=500, soap=soap)
            return train(RNG, Regression(), batches, [next(batches)], plan).history[-1].validation_loss

    assert final_loss(soap=True) < final_loss(soap=False) / 100


def test_a_checkpoints_tensors_hold_all_of_a_rotated_run():
    first, resumed = (Weights(Regression(), replace(PLAN, soap=True)) for _ in range(2))
    for step, gradient in enumerate(torch.randn(60, 2, 8)):
        if step == 30:
            overwrite(resumed.tensors(), first.tensors())
        for weights in (first, resumed)[: 1 + (step >= 30)]:
            weights.trained[0].grad = gradient.clone()
            weights.update(0.1, step)
    assert torch.equal(first.trained[0], resumed.trained[0])


def test_a_step_does_not_wait_for_the_device():
    reads = []

    class Noting(EagerDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._local_scalar_dense.default:
                reads.append(operation)
            return operation(*args, **(kwargs or {}))

    with Noting():
        assert torch.ones(()).item() == len(reads)
        train(RNG, Mean(), stream(), held_out(), replace(PLAN, checks=2, soap=True))
    assert len(reads) < PLAN.steps / 5


@pytest.mark.parametrize(("width", "threads"), [(4, 1), (2**20, 3)])
def test_only_large_layers_train_on_several_threads(width, threads):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.layer, self.seen = nn.Parameter(torch.ones(1)), nn.Identity(), set()

        def loss(self, rng, batch, progress):
            if self.training:
                self.seen.add(torch.get_num_threads())
            return self.layer(self.weight.expand(width)).square().mean().expand(3)

    torch.set_num_threads(3)
    try:
        train(RNG, network := Wide(), itertools.repeat(None), [None], replace(PLAN, steps=2))
        assert network.seen == {threads} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
