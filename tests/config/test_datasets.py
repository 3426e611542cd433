from pathlib import Path

import msgspec
import pytest

from hpcdl.base.errors import InputError
from hpcdl.config import urls
from hpcdl.config.datasets import (
    DataFiles,
    DataSource,
    Transform,
    check_source,
    sample_shapes,
    with_data,
)

LAYER = DataSource(kind="input", transform=Transform(crop_size=24))


def test_a_source_survives_json_and_knows_its_shapes():
    source = with_data(LAYER, "fashion-mnist-sample")
    check_source(source)
    assert msgspec.json.decode(msgspec.json.encode(source), type=DataSource) == source
    assert sample_shapes(source) == {"data": (1, 24, 24), "label": ()}


def test_paths_are_tried_from_the_working_directory_then_the_solvers_folder(tmp_path):
    for name in ("both", "solver/both", "solver/beside"):
        Path(name).mkdir(parents=True)
    assert urls.resolve("both/", Path("solver")) == str(tmp_path / "both")
    assert urls.resolve("beside", Path("solver")) == str(tmp_path / "solver/beside")
    assert urls.resolve("file:/a/b/") == urls.resolve("file:///a/b") == "/a/b"
    assert with_data(DataSource(kind="input", phase="test"), DataFiles(train="both")) is None


def test_missing_data_is_refused_with_the_fix():
    Path("level").mkdir()
    for name in ("level/CURRENT", "level/MANIFEST-000002", "x-images-idx3-ubyte", "notes"):
        Path(name).write_text("words")
    Path("empty").mkdir()
    for data, message in {
        "cifar10": "run `hpcdl data get cifar10`",
        "cifar-10": "Did you mean 'cifar10'",
        DataFiles(train="nowhere"): "nowhere does not exist",
        DataFiles(train="level"): "LevelDB.*hpcdl data pack",
        DataFiles(train="x-images-idx3-ubyte"): "no .*x-labels-idx1-ubyte",
        DataFiles(train="notes"): "no format",
        DataFiles(train="empty"): "is empty",
    }.items():
        with pytest.raises(InputError, match=message):
            check_source(with_data(LAYER, data))
    with pytest.raises(InputError, match="has no data"):
        check_source(LAYER)
    with pytest.raises(InputError, match="hpcdl data mean"):
        layer = DataSource(kind="input", transform=Transform(mean_file="lost"))
        check_source(with_data(layer, "fashion-mnist-sample"))


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1/data",
        "s3://id:hunter2/x@bucket/data",
        "http://127.0.0.1/data?a=1&X-Amz-Signature=hunter2",
        "webhdfs://127.0.0.1/data?delegation=hunter2",
    ],
)
def test_secrets_in_urls_are_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="password or a token") as error:
        urls.resolve(url)
    assert "hunter2" not in str(error.value)


def test_ports_and_user_names_are_not_secrets():
    url = "webhdfs://me@127.0.0.1:9870/user/me@site/data"
    assert urls.resolve(url) == url
