import json
from pathlib import Path

import numpy as np
import pytest

from hpcdl.base.errors import InputError
from hpcdl.features.tables import write_features
from tests.data.samples import invoke


def write(path, labels, values):
    ids = [str(number) for number in range(len(labels))]
    write_features(Path(path), [(ids, {"label": labels, "f": values})], path.split(".")[1])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_saved_numbers_classify_unscaled_features(classes):
    labels = np.arange(150) % classes
    values = np.random.RandomState(0).normal(np.eye(3)[labels], 0.1) * [1000, 1, 0.01] + 5
    write("f.parquet", labels * 2.0, values.astype(np.float32))
    done = invoke("classify", "f.parquet", "--features", "f", "--output", "model.json", "--json")
    assert json.loads(done.stdout)["accuracy"] == 1
    model = json.loads(Path("model.json").read_text())
    scores = values @ np.transpose(model["weights"]) + model["biases"]
    assert np.take(model["classes"], scores.argmax(axis=1)).tolist() == (labels * 2).tolist()


def test_the_score_is_on_rows_that_were_not_fitted():
    write("f.json", np.arange(200.0) % 2, np.random.RandomState(0).rand(200, 300))
    result = json.loads(invoke("classify", "f.json", "--features", "f", "--json").stdout)
    assert (result["train_samples"], result["held_out_samples"]) == (160, 40)
    assert result["accuracy"] < 0.75  # noise, which the fitted rows would match perfectly


def test_refusals():
    labels, values = np.arange(10.0) % 2, np.ones((10, 2))
    write("good.json", labels, values)
    write("nan.json", labels, values * np.nan)
    write("same.json", labels * 0, values)
    write("cut.parquet", labels, values)
    Path("cut.parquet").write_bytes(Path("cut.parquet").read_bytes()[:100])
    Path("text.json").write_text("id,label\n")
    for arguments, message in [
        (["good.json", "--features", "ff"], "no column 'ff'. Did you mean 'f'"),
        (["good.json", "--features", "label"], "both a feature and the label"),
        (["good.json", "--features", "label", "--label", "f"], "one class a row"),
        (["nan.json", "--features", "f"], "finite numbers"),
        (["same.json", "--features", "f"], "nothing to learn"),
        (["cut.parquet", "--features", "f"], "cut short"),
        (["text.json", "--features", "f"], "text.json:1"),
        (["none.json", "--features", "f"], "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            invoke("classify", *arguments)
