import dataclasses
import hashlib
import io
import shutil
import tarfile
from pathlib import Path

import pytest

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.config import datasets
from hpcdl.config.datasets import DataSource, check_source, data_home, with_data
from hpcdl.data.download import DOWNLOADS
from hpcdl.data.feed import Feed
from tests.data.samples import invoke, whole
from tests.support import require

DEBIAN = datasets.SYSTEM_DATA / "fashion-mnist"


def known(name, phase="train"):
    return with_data(DataSource(kind="input", phase=phase), name)


def publish(monkeypatch, name, members):
    """A small archive laid out as the real one is, under its own checksum."""
    (file_name,) = DOWNLOADS[name].sha256
    with tarfile.open(file_name, "w:gz") as tar:
        for member_name, contents in members.items():
            member = tarfile.TarInfo(member_name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    sha256 = {file_name: hashlib.sha256(Path(file_name).read_bytes()).hexdigest()}
    monkeypatch.setitem(DOWNLOADS, name, dataclasses.replace(DOWNLOADS[name], sha256=sha256))


def test_fashion_mnist_is_found_in_debian_or_downloaded(server, monkeypatch):
    require(DEBIAN.is_dir(), "needs Debian's dataset-fashion-mnist")
    command = ("data", "get", "fashion-mnist", "--mirror", f"{server.url}/mirror")
    assert (invoke(*command).stdout, server.asked) == (f"{DEBIAN}\n", [])
    monkeypatch.setattr(datasets, "SYSTEM_DATA", Path("none"))
    with pytest.raises(InputError, match="hpcdl data get fashion-mnist"):
        check_source(known("fashion-mnist"))
    Path("mirror").symlink_to(DEBIAN)
    server.failures = [503]
    assert invoke(*command).stdout == f"{data_home() / 'fashion-mnist'}\n"
    assert len(Feed(known("fashion-mnist", "test"))) == 10_000


def test_a_wrong_or_missing_file_is_not_kept(server):
    with pytest.raises(HpcdlError, match="cannot download"):
        invoke("data", "get", "mnist", "--mirror", server.url)
    shutil.copytree(datasets.known_folder("fashion-mnist-sample"), "mirror")
    with pytest.raises(HpcdlError, match="wrong checksum"):
        invoke("data", "get", "mnist", "--mirror", f"{server.url}/mirror")
    assert not list(data_home().iterdir())


def test_cifar10(server, monkeypatch):
    files = {"data_batch_1.bin": b"\1", "data_batch_2.bin": b"\2", "test_batch.bin": b"\3"}
    members = {f"cifar-10-batches-bin/{name}": byte * 3073 for name, byte in files.items()}
    publish(monkeypatch, "cifar10", members)
    invoke("data", "get", "cifar10", "--mirror", server.url)
    assert whole(known("cifar10"))["label"].tolist() == [1, 2]
    assert whole(known("cifar10", "test"))["label"].tolist() == [3]


def test_imdb_from_a_folder(monkeypatch):
    reviews = {
        "aclImdb/train/pos/1_9.txt": b"Good<br />good\tfilm",
        "aclImdb/train/neg/2_1.txt": b"Bad\nfilm",
        "aclImdb/train/unsup/3_0.txt": b"Unlabelled",
        "aclImdb/test/pos/4_8.txt": b"good plot",
    }
    publish(monkeypatch, "imdb", reviews)
    invoke("data", "get", "imdb", "--mirror", ".")
    assert whole(known("imdb"))["label"].tolist() == [1, 0]
    assert whole(known("imdb", "test"))["data"][0, -3:].tolist() == [0, 3, 1]
