"""Lightning's Trainer logs, stops before the walltime, and resumes in mid-epoch.

In a job this is attached by itself. Lightning's entry point for callbacks would not do: it needs
an install, and cannot choose `ckpt_path`. Under `python -I`, one line does it:

    from hpcdl.integrations.lightning import attach; attach()
"""

from __future__ import annotations

import functools
import inspect
import os
from importlib import import_module
from typing import Any

from ..rank.environment import RUN_DIR
from ..rank.training import Training

_KEY = "hpcdl"  # in a checkpoint


def attach(trainer_class: Any = None) -> None:
    trainer_class = trainer_class or import_module("lightning.pytorch").Trainer
    original = trainer_class.fit
    if RUN_DIR not in os.environ or hasattr(original, "is_hpcdl_s"):
        return
    base = trainer_class.__module__.partition(".trainer")[0]

    @functools.wraps(original)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_tuning_or_spawning(self):
            return original(self, *args, **kwargs)
        training, call = Training(), inspect.signature(original).bind(self, *args, **kwargs)
        if checkpoint := training.checkpoint():
            call.arguments["ckpt_path"] = checkpoint
        callback = _callback_class(base)(training)
        self.callbacks.append(callback)
        try:
            with training.listening():
                return original(*call.args, **call.kwargs)
        finally:
            self.callbacks[:] = [one for one in self.callbacks if one is not callback]

    vars(fit)["is_hpcdl_s"] = True
    trainer_class.fit = fit


def _is_tuning_or_spawning(trainer: Any) -> bool:
    """A tuner's steps are not the run's, and a spawned process cannot be given the callback."""
    names = {type(one).__name__ for one in (*trainer.callbacks, trainer.strategy.launcher)}
    return bool(names & {"LearningRateFinder", "BatchSizeFinder", "_MultiProcessingLauncher"})


@functools.lru_cache(maxsize=None)  # noqa: UP033 (a rank's Python may be 3.8)
def _callback_class(base: str) -> Any:
    return type("HpcdlCallback", (_Hooks, import_module(base).Callback), {})


class _Hooks:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._order = _EpochOrder(training)
        self._logged_step = self._users_saved_step = -1
        self._is_stopping = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._training.listen()  # Lightning has taken SIGTERM, and would exit 0 without saving
        if trainer.num_training_batches != float("inf") and (trainer.max_epochs or 0) > 0:
            steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
            self._training.last_step = steps * trainer.max_epochs * len(trainer.optimizers)
        if trainer.max_steps > 0:
            self._training.last_step = min(self._training.last_step or 1 << 60, trainer.max_steps)
        self._order.start(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._order.note_epoch(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        for saver in trainer.checkpoint_callbacks:
            step = getattr(saver, "_last_global_step_saved", 0)
            path = getattr(saver, "_last_checkpoint_saved", "")
            is_whole = path and not getattr(saver, "save_weights_only", True)
            if is_whole and step == trainer.global_step > self._users_saved_step:
                self._users_saved_step = step
                self._training.remember(path)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        step, training = trainer.global_step, self._training
        if trainer.fit_loop._should_accumulate():  # a checkpoint would lose the gradients
            return
        is_last = step == training.last_step
        # At an epoch's end its validation is still to come, so the next step is a better place.
        self._is_stopping |= not is_last and training.should_stop()
        stops = self._is_stopping and not is_last
        has_one_step = trainer.num_training_batches <= trainer.accumulate_grad_batches
        stops &= has_one_step or not trainer.is_last_batch
        every = trainer.log_every_n_steps or 50
        if training.is_progress_due() or is_last or stops or step % every == 0:
            self._log_step(trainer, outputs)
        if stops:
            path = f"{training.stem}.ckpt"
            trainer.save_checkpoint(path)
            training.remember(path)
            training.stop(step)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._training.log(trainer.global_step, _logged(trainer, "validation"), "val")

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._order.state()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._order.saved = checkpoint.get(_KEY)

    def _log_step(self, trainer: Any, outputs: Any) -> None:
        if trainer.global_step > self._logged_step:
            self._logged_step = trainer.global_step
            values = {"epoch": trainer.current_epoch}
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            if loss is not None:  # Lightning has divided it among the accumulated batches
                values["loss"] = loss * trainer.accumulate_grad_batches
            self._training.log(trainer.global_step, {**values, **_logged(trainer, "training")})


def _logged(trainer: Any, stage: str) -> dict[str, Any]:
    """`callback_metrics` mixes the stages, but each loop knows the names that it has logged."""
    loop = trainer.fit_loop.epoch_loop
    results = (loop if stage == "training" else loop.val_loop)._results
    names = {result.meta.name for result in results.values()}
    found = trainer.callback_metrics.items()
    return {name: value for name, value in found if name.partition("/dataloader")[0] in names}


class _EpochOrder:
    """Lightning resumes an epoch with the right count of batches, but from its first samples.

    So the epoch's order is made again, from the generators' states, and what was seen is skipped.
    """

    def __init__(self, training: Training) -> None:
        self.saved: dict[str, Any] | None = None
        self._training = training
        self._torch = import_module("torch")
        self._at_epoch_start: list[Any] = []
        self._is_first_epoch = True  # of this process

    def state(self) -> dict[str, Any]:
        return {"epoch_generators": self._at_epoch_start}

    def note_epoch(self, trainer: Any) -> None:
        """Lightning makes the first epoch's iterator earlier, so that one is made again here."""
        self._at_epoch_start = [one.get_state() for one in self._generators(trainer)]
        if self._training.may_stop and self._is_first_epoch and not _is_stateful(trainer):
            iter(trainer.fit_loop._data_fetcher)
        self._is_first_epoch = False

    def start(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        seen = loop.epoch_loop.batch_progress.current.processed
        self._is_first_epoch = not (loop.restarting and 0 < seen < trainer.num_training_batches)
        if self._is_first_epoch or _is_stateful(trainer):
            return
        states = (self.saved or {}).get("epoch_generators") or []
        if not self._training.may_stop or len(states) != len(self._generators(trainer)):
            self._training.say("warning: the resumed epoch may repeat samples, and miss others")
            return
        self._at_epoch_start = states
        for generator, state in zip(self._generators(trainer), states):  # noqa: B905
            generator.set_state(state.cpu())
        for sampler in _samplers(trainer):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(loop.epoch_progress.current.processed)
        self._training.say(f"skipping the {seen} batches of this epoch that were trained on")
        fetcher = iter(loop._data_fetcher)
        for _ in range(seen):
            self._training.is_progress_due()  # a sign of life
            next(fetcher.iterator, None)

    def _generators(self, trainer: Any) -> list[Any]:
        owners = [*_loaders(trainer), *_samplers(trainer)]
        own = (getattr(owner, "generator", None) for owner in owners)
        return [self._torch.default_generator, *(one for one in own if one is not None)]


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _samplers(trainer: Any) -> list[Any]:
    owners: list[Any] = [
        one for own in _loaders(trainer) for one in (own, getattr(own, "batch_sampler", None))
    ]
    return [owner.sampler for owner in owners if hasattr(owner, "sampler")]


def _is_stateful(trainer: Any) -> bool:
    return all(hasattr(loader, "load_state_dict") for loader in _loaders(trainer))
