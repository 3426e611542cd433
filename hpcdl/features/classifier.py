"""A logistic regression on extracted features, saved as plain numbers rather than a pickle."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcdl.base.errors import InputError
from hpcdl.base.log import warn
from hpcdl.data.reader import Array
from hpcdl.data.scratch import writing
from hpcdl.features.tables import read_columns
from hpcdl.runs.files import FORMAT

MAX_ITERATIONS = 1000
MIN_SAMPLES = 5


def classify(
    table: str, features: Sequence[str], label: str, output: str, *, held_out: float, seed: int
) -> dict[str, Any]:
    """Fit on most rows and score on the rest. The saved model is the one that was scored."""
    if label in features:
        raise InputError(f"'{label}' is both a feature and the label. Take it out of --features.")
    if output == table:
        raise InputError("--output would overwrite the features. Choose another file.")
    columns = read_columns(table, [*features, label])
    labels = _labels(columns[label], table, label)
    values = np.hstack([_numbers(columns[name], table, name) for name in features])
    fitted, scored = _split(labels, held_out, seed)
    classes, weights, biases = _fit(values[fitted], labels[fitted])
    predicted = classes[np.argmax(values[scored] @ weights.T + biases, axis=1)]
    names, counts = np.unique(labels[fitted], return_counts=True)
    result = {
        "accuracy": float(np.mean(predicted == labels[scored])),
        "majority_accuracy": float(np.mean(labels[scored] == names[counts.argmax()])),
        "train_samples": len(fitted),
        "held_out_samples": len(scored),
        "classes": classes.tolist(),
        "features": list(features),
    }
    model = {"format": FORMAT, **result, "weights": weights.tolist(), "biases": biases.tolist()}
    with writing(output) as path:
        path.write_text(json.dumps(model) + "\n")
    return result


def _labels(cells: Array, table: str, name: str) -> Array:
    if len(cells) < MIN_SAMPLES:
        raise InputError(f"{table} has {len(cells)} rows, too few to fit and to score a model.")
    labels = cells.ravel()
    whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()
    if len(labels) != len(cells) or not (whole or labels.dtype.kind in "iubU"):
        raise InputError(
            f"{table}: column '{name}' must hold one class a row: a whole number or a name. "
            "Choose another with --label."
        )
    if len(np.unique(labels)) < 2:
        raise InputError(f"{table}: every row has the same '{name}', so there is nothing to learn.")
    return labels.astype(np.int64) if whole else labels


def _numbers(cells: Array, table: str, name: str) -> Array:
    if cells.dtype.kind not in "fiub" or not cells.size or not np.isfinite(cells).all():
        raise InputError(
            f"{table}: column '{name}' must hold finite numbers. Is it a blob, from a net that "
            "has not diverged?"
        )
    return cells.reshape(len(cells), -1).astype(np.float32, copy=False)


def _split(labels: Array, held_out: float, seed: int) -> tuple[Array, Array]:
    """Each class gives its share to the held-out rows, but keeps at least one row for fitting."""
    order = np.random.RandomState(seed).permutation(len(labels))
    is_scored = np.zeros(len(labels), bool)
    for name in np.unique(labels):
        rows = order[labels[order] == name]
        is_scored[rows[: min(max(1, round(len(rows) * held_out)), len(rows) - 1)]] = True
    if not is_scored.any():
        raise InputError("no class has two rows, so none can be held out. Check --label.")
    return np.flatnonzero(~is_scored), np.flatnonzero(is_scored)


def _fit(values: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The classes, and a row of weights and a bias for each, to apply to unscaled features."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler(copy=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = LogisticRegression(max_iter=MAX_ITERATIONS).fit(
            scaler.fit_transform(values), labels
        )
    if model.n_iter_.max() >= MAX_ITERATIONS:
        warn(f"the fit had not settled after {MAX_ITERATIONS} iterations.")
    weights = model.coef_ / scaler.scale_
    biases = model.intercept_ - weights @ scaler.mean_
    if len(model.classes_) == 2:  # scikit-learn keeps only the second class's score
        weights, biases = np.vstack([0 * weights, weights]), np.append(0, biases)
    return model.classes_, weights, biases
