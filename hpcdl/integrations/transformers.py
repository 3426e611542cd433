"""transformers' Trainer logs, stops before the walltime, and resumes.

In a job this is attached by itself. Under `python -I`, with hpcdl installed, one line does it:

    from hpcdl.integrations.transformers import attach; attach()
"""

from __future__ import annotations

import functools
import math
import os
from importlib import import_module
from typing import Any

from ..rank.environment import RUN_DIR
from ..rank.training import Training

_TIMINGS = ("_runtime", "_per_second", "total_flos")


def attach(trainer_class: Any = None) -> None:
    trainer_class = trainer_class or import_module("transformers").Trainer
    original = trainer_class.train
    if RUN_DIR not in os.environ or hasattr(original, "is_hpcdl_s"):
        return

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        training = Training()
        self.remove_callback(_callback_class())  # an earlier call's
        self.add_callback(_callback_class()(training))
        with training.listening():
            return original(self, training.checkpoint() or resume_from_checkpoint, *args, **kwargs)

    vars(train)["is_hpcdl_s"] = True
    trainer_class.train = train


@functools.lru_cache(maxsize=None)  # noqa: UP033 (a rank's Python may be 3.8)
def _callback_class() -> Any:
    return type("HpcdlCallback", (_Hooks, import_module("transformers").TrainerCallback), {})


class _Hooks:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._is_stopping = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.last_step = state.max_steps
        self._training.listen()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training.is_progress_due():
            self._log_progress(state)
        if state.global_step < state.max_steps and self._training.should_stop():
            self._is_stopping = True
        control.should_save |= self._is_stopping  # again, if save_strategy="best" undid it

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
        self._training.remember(folder)
        if self._is_stopping:
            self._log_progress(state)
            self._training.stop(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_runtime" in logs:  # a summary, whose train_loss is a mean since the start
            self._log_progress(state)
            return
        values = {name: one for name, one in logs.items() if not name.endswith(_TIMINGS)}
        if values.get("loss") == 0 and math.isnan(values.get("grad_norm") or 0):
            values["loss"] = math.nan  # which logging_nan_inf_filter hides
        is_evaluation = any(name.startswith("eval_") for name in values)
        self._training.log(state.global_step, values, "eval" if is_evaluation else "train")

    def _log_progress(self, state: Any) -> None:
        self._training.log(state.global_step, {"epoch": state.epoch or 0})
