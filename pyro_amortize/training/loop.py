"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.devices import threads_for
from pyro_amortize.progress import progress_bar, silenced
from pyro_amortize.randomness import draw_seed, generator
from pyro_amortize.training.ranks import Ranks
from pyro_amortize.training.schedule import Outcome, Plan, Position, Record, Schedule
from pyro_amortize.training.weights import Weights, read_checkpoint, write_checkpoint

_MAX_SKIPS_IN_A_ROW = 25  # steps with no finite gradient, after which training has diverged
_WINSORISED_SHARE = 0.01  # of the validation losses, so that one wild example cannot choose the weights
_VALIDATION_SEED = 7_340_033


def train(
    rng: Generator, objective: nn.Module, batches: Iterator[Any], validation: Sequence[Any], plan: Plan
) -> Outcome:
    """Minimise `objective.loss(rng, batch, progress)`, a loss for each example, and keep the best weights.

    `progress` runs from 0 to 1. Validation always passes 1, so that its losses can be compared. The weights
    that the run starts from are validated too, and stay if training only makes them worse.

    Under `torch.distributed`, every rank calls this from its main thread, with its own batches.

    Raises:
        FloatingPointError: If the loss or its gradient stays non-finite. As after any error, the objective
            is left with the best weights so far.
    """
    if not any(value.requires_grad for value in objective.parameters()):
        raise ValueError("The objective has no parameter to train.")
    if not len(validation):
        raise ValueError("Training needs at least one validation batch.")
    run = _Run(rng, objective, batches, validation, plan)
    modes = {module: module.training for module in objective.modules()}
    interrupted = False
    try:
        if not run.position.finished:
            if run.position.step:  # a resumed run must not draw its first simulations over again
                rng.manual_seed(draw_seed(rng) + run.position.step)
            with run.ranks.deferring_interrupts():
                run.finish()
    except KeyboardInterrupt:
        interrupted = True
    finally:
        run.weights.restore_best()
        run.weights.clear_gradients()
        for module, mode in modes.items():
            module.training = mode
    return Outcome(run.position.history, interrupted, run.position.skipped)


class _Loss(nn.Module):
    """An objective's loss as a `forward`, the only call whose gradients several processes synchronise."""

    def __init__(self, objective: Any) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, rng: Generator, batch: Any, progress: float) -> Tensor:
        return self.objective.loss(rng, batch, progress)


class _Run:
    def __init__(
        self,
        rng: Generator,
        objective: nn.Module,
        batches: Iterator[Any],
        validation: Sequence[Any],
        plan: Plan,
    ) -> None:
        self.objective, self.batches, self.validation, self.plan = objective, batches, validation, plan
        self.rng, self.ranks = rng, Ranks(next(objective.parameters()).device)
        self.loss = _Loss(objective)
        self.synchronised = self.ranks.wrap(self.loss)
        self.weights = Weights(objective, plan)
        self.position = Position()
        if plan.checkpoint is not None:
            Path(plan.checkpoint).parent.mkdir(parents=True, exist_ok=True)
            if Path(plan.checkpoint).exists():
                self.position = read_checkpoint(plan.checkpoint, self.weights)
            latest, negated_earliest = self.ranks.largest(self.position.step, -self.position.step)
            if latest != -negated_earliest:
                raise ValueError(f"The ranks see different files at {plan.checkpoint}. Use a shared folder.")
        self.schedule = Schedule(plan, self.position)
        self.unread_losses: list[Tensor] = []
        self.recent_losses: list[float] = []
        self.skips_in_a_row, self.max_skips = 0, min(_MAX_SKIPS_IN_A_ROW, plan.steps)

    def finish(self) -> None:
        """Train from the present position to the end."""
        position = self.position
        began = time.monotonic()
        with _output_sizes(self.objective) as sizes:
            self.best_losses = self._validate_best()
        self.latest = (position.step, self.best_losses) if position.step == 0 else None
        self.schedule.note_check(began)
        with (
            threads_for(max(sizes, default=0)),
            silenced(self.ranks.rank > 0),
            progress_bar(self.plan.title, 100, delay=0.5) as bar,
        ):
            while not position.finished:
                position.progress, stop = self.ranks.largest(
                    self.schedule.progress(), self.ranks.asked_to_stop
                )
                if stop:
                    raise KeyboardInterrupt
                began = time.monotonic()
                if position.progress >= 1 or self.ranks.largest(self.schedule.check_is_due())[0]:
                    self._check()
                    self.schedule.note_check(began)
                    bar.set_postfix_str(f"validation loss {position.history[-1].validation_loss:.4g}", False)
                else:
                    self._step()
                    self.schedule.note_step(began)
                if int(100 * position.progress) > bar.n:
                    bar.update(int(100 * position.progress) - bar.n)

    def _step(self) -> None:
        position = self.position
        try:
            batch = next(self.batches)
        except StopIteration:
            raise ValueError(f"The training batches ran out after {position.step} steps.") from None
        self.weights.clear_gradients()
        with torch.enable_grad():
            loss = self.synchronised(self.rng, batch, position.progress).mean()
            # A loss that is not finite makes the gradient NaN, so that every rank skips this step.
            (loss * (1 + 0 * loss.detach())).backward()
        is_taken = self.weights.update(self.schedule.learning_rate(), position.step)
        self.unread_losses.append(loss.detach().where(is_taken, math.nan))
        position.step += 1
        if len(self.unread_losses) + self.skips_in_a_row >= self.max_skips:
            self._read_losses()

    def _read_losses(self) -> None:
        """Many at once, since each reading waits for the device. NaN stands for a skipped step."""
        for value in torch.stack(self.unread_losses).tolist() if self.unread_losses else ():
            if math.isnan(value):
                self.position.skipped += 1
                self.skips_in_a_row += 1
            else:
                self.recent_losses.append(value)
                self.skips_in_a_row = 0
        self.unread_losses = []
        if self.skips_in_a_row >= self.max_skips:
            raise FloatingPointError(
                f"The training loss or its gradient was not finite for {self.skips_in_a_row} steps in a row, "
                f"up to step {self.position.step}. The best weights so far are restored. Look for extreme "
                "values in the simulations, or lower the learning rate."
            )

    def _check(self) -> None:
        """Validate, keep the weights if they are the best, and write the checkpoint."""
        position, plan = self.position, self.plan
        last = position.progress >= 1
        self._read_losses()
        self.ranks.share(self.objective.buffers())
        with self.weights.averaged():
            if self.latest is None or self.latest[0] != position.step:
                self.latest = (position.step, self._validate())
            losses = self.latest[1]
            # The annealed end wins unless it is clearly worse: the least of many noisy losses flatters.
            if losses.mean() < self.best_losses.mean() or (last and _as_good(losses, self.best_losses)):
                self.weights.best, self.best_losses = self.weights.snapshot(), losses
                position.best_progress, position.checks_since_best = position.progress, 0
            else:
                position.checks_since_best += 1
        if last and not self.best_losses.isfinite().all():
            raise FloatingPointError(
                "The validation loss was never finite. Look for extreme values in the simulations."
            )
        recent = self.ranks.concatenate(torch.tensor(self.recent_losses, dtype=torch.float64, device="cpu"))
        self.recent_losses = []
        position.history.append(
            Record(
                plan.stage, position.step, self.schedule.seconds(), recent.mean().item(), losses.mean().item()
            )
        )
        position.finished = last
        if not last and plan.patience is not None and position.checks_since_best >= plan.patience:
            position.gave_up_at = (position.step, position.progress)
            self.weights.restore_best()
            self.latest = (position.step, self.best_losses)
        if plan.checkpoint is not None and self.ranks.rank == 0:
            write_checkpoint(plan.checkpoint, self.weights, position)

    def _validate_best(self) -> Tensor:
        """Measure the best weights afresh, since a resumed run may have other validation data."""
        current = self.weights.snapshot()
        self.weights.load(self.weights.best)
        losses = self._validate()
        self.weights.load(current)
        return losses

    def _validate(self) -> Tensor:
        """Each example's winsorised loss, under the same noise every time."""
        self.objective.eval()
        rng = generator(_VALIDATION_SEED + self.ranks.rank, self.rng.device)
        with torch.no_grad():
            parts = [self.loss(rng, batch, 1.0).detach().flatten() for batch in self.validation]
        self.objective.train()
        return _winsorise(self.ranks.concatenate(torch.cat(parts).cpu().double()))


@contextmanager
def _output_sizes(network: nn.Module) -> Iterator[list[int]]:
    """Collects the number of elements that each layer returns inside the block."""
    sizes: list[int] = []

    def note(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks:
        for layer in network.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(note))
        yield sizes


def _winsorise(losses: Tensor) -> Tensor:
    """Pull the extremes in to the nearest other value. A loss that is not finite counts as the largest."""
    losses = torch.where(losses.isfinite(), losses, math.inf)
    count = min(math.ceil(_WINSORISED_SHARE * len(losses)), (len(losses) - 1) // 2)
    ordered = losses.sort().values
    return losses.clamp(ordered[count], ordered[-1 - count])


def _as_good(losses: Tensor, best: Tensor) -> bool:
    """Whether the paired excess over the best losses is within two standard errors of zero."""
    excess = losses - best
    return bool(excess.mean() <= 2 * excess.std(correction=0) / math.sqrt(len(excess)))
