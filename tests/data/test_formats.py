import io
import shutil
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from hpcdl.base.errors import InputError
from hpcdl.config.caffe.schema import message_class
from hpcdl.config.datasets import DataFiles, DataSource, Transform, known_folder, with_data
from hpcdl.data.databases import write_database
from hpcdl.data.feed import Feed
from hpcdl.data.images import Decoder
from tests.data.samples import GOLDENS, source, take, whole

Datum = message_class("Datum")


def png(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "png")
    return encoded.getvalue()


def noise(*shape):
    return np.random.RandomState(0).randint(0, 256, shape).astype(np.uint8)


def bgr(pixels):
    return pixels.transpose(2, 0, 1)[::-1]


def test_encoded_datums_are_bgr_and_channels_last():
    pixels = noise(5, 6, 3)
    write_database(Path("db"), [(b"a", Datum(data=png(pixels), encoded=True).SerializeToString())])
    images = whole(source("db", transform=Transform(mean_values=(1, 2, 3))))["data"]
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert np.array_equal(images[0], bgr(pixels) - np.reshape([1, 2, 3], (3, 1, 1)))
    assert Feed(source("db", transform=Transform(force_gray=True))).shapes["data"] == (1, 5, 6)


@pytest.mark.parametrize("key", ["{:05d}", "{:08d}_x.jpg", "{}", "img {}", "{:03d}0"])
def test_any_keys_are_read_in_their_order_and_at_random(key):
    keys = sorted(key.format(number).encode() for number in range(70))
    datums = [Datum(channels=1, height=1, width=1, float_data=[i / 2], label=i) for i in range(70)]
    write_database(Path("db"), zip(keys, (d.SerializeToString() for d in datums), strict=True))
    assert whole(source("db"))["label"].tolist() == list(range(70))
    shuffled = take(Feed(source("db", shuffle=True)), 7, seed=1, global_batch=10)
    assert sorted(shuffled["label"].tolist()) == list(range(70))
    assert torch.equal(shuffled["data"].flatten() * 2, shuffled["label"])


def test_reading_a_large_database_does_not_keep_it_in_memory():
    record = Datum(channels=1, height=512, width=512, data=bytes(1 << 18)).SerializeToString()
    write_database(Path("db"), ((b"%08d" % number, record) for number in range(240)))
    feed = Feed(source("db"))
    assert sum(len(span) for span, _ in feed.each_once(batch_size=4)) == 240
    mapping = Path("/proc/self/smaps").read_text().split(str(Path("db/data.mdb").resolve()))[1]
    assert int(mapping.split("Rss:")[1].split()[0]) < 30_000  # kB, of 60 MB


def test_a_database_is_opened_without_locks_and_more_than_once():
    shutil.copytree(GOLDENS / "train_lmdb", "db")
    assert [len(feed) for feed in (Feed(source("db")), Feed(source("db")))] == [96, 96]
    assert [path.name for path in Path("db").iterdir()] == ["data.mdb"]


def test_damaged_files_are_named():
    Path("cut").mkdir()
    Path("cut/data.mdb").write_bytes((GOLDENS / "train_lmdb/data.mdb").read_bytes()[:20_000])
    Path("junk").mkdir()
    Path("junk/data.mdb").write_bytes(b"junk" * 3000)
    with lmdb.open("other") as database, database.begin(write=True) as transaction:
        transaction.put(b"key", b"not a datum")
    lmdb.open("empty").close()
    shutil.copytree(known_folder("fashion-mnist-sample"), "idx")
    images = Path("idx/train-images-idx3-ubyte.gz")
    images.write_bytes(images.read_bytes()[:5000])
    for name in ("a.bin", "a.h5", "a.parquet"):
        Path(name).write_bytes(b"junk")
    for path, message in {
        "cut": "cut short",
        "junk": "cannot open the LMDB",
        "other": "record 'key' .* not a Caffe Datum",
        "empty": "no samples",
        "idx": "cut short",
        "a.bin": "not a CIFAR-10",
        "a.h5": "not HDF5",
        "a.parquet": "not Parquet",
    }.items():
        with pytest.raises(InputError, match=message):
            Feed(source(path))


def test_cifar_files_are_joined_and_chosen_by_phase():
    records = noise(7, 3073)
    Path("cifar").mkdir()
    for name, rows in {
        "data_batch_1": [0, 1],
        "data_batch_2": [2, 3, 4],
        "test_batch": [5],
    }.items():
        records[rows].tofile(f"cifar/{name}.bin")
    batch = whole(source("cifar"))
    assert np.array_equal(batch["data"], records[:5, 1:].reshape(5, 3, 32, 32))
    assert batch["label"].tolist() == records[:5, 0].tolist()
    assert whole(source("cifar", phase="test"))["label"].tolist() == [records[5, 0]]


def test_a_test_folder_is_numbered_by_the_training_classes():
    for name in ("train/ant/1.png", "train/bee/sub/_2.PNG", "train/cow/3.png", "test/cow/4.png"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(png(noise(4, 4, 3)))
    Path("train/README").write_text("not an image")
    files = DataFiles(train="train", test="test")
    assert whole(with_data(DataSource(kind="input"), files))["label"].tolist() == [0, 1, 2]
    test = with_data(DataSource(kind="input", phase="test", shapes=((1, 8, 6),)), files)
    assert whole(test)["label"].tolist() == [2]
    assert Feed(test).shapes == {"data": (1, 8, 6), "label": ()}


def test_image_lists_crop_images_of_any_size():
    Path("root").mkdir()
    Path("root/a b.png").write_bytes(png(noise(6, 8)))
    Path("root/c.png").write_bytes(png(noise(9, 7, 3)))
    Path("list.txt").write_text("a b.png 4\nc.png 2\n")
    fields = {"kind": "image_list", "path": "list.txt", "root_folder": "root/", "phase": "test"}
    batch = whole(DataSource(**fields, transform=Transform(crop_size=5)))
    assert np.array_equal(batch["data"][1], bgr(noise(9, 7, 3))[:, 2:7, 1:6])
    assert batch["label"].tolist() == [4, 2]
    with pytest.raises(InputError, match="both 3x6x8 and 3x9x7"):
        whole(DataSource(**fields))


@pytest.mark.parametrize("size", [(7, 9), (40, 33)])
def test_resizing_is_plain_bilinear_as_in_caffe(size):
    pixels = noise(20, 25, 3)
    image = torch.tensor(bgr(pixels).copy())[None].float()
    expected = torch.nn.functional.interpolate(image, size, mode="bilinear")[0].numpy()
    assert np.abs(Decoder(size=size).array(png(pixels)) - expected).max() <= 1.001


def test_hdf5_lists():
    for number in range(2):
        with h5py.File(f"{number}.h5", "w") as file:
            file["x"] = np.arange(12.0).reshape(4, 3) + 12 * number
            file["y"] = np.arange(4) + 4 * number
    Path("list.txt").write_bytes(b"\xef\xbb\xbf0.h5\r\n\r\n1.h5\r\n")
    feed = Feed(source("list.txt", tops=("y", "x"), shuffle=True))
    batch = take(feed, 1, seed=0, global_batch=16)
    assert sorted(batch["y"].tolist()) == sorted([*range(8)] * 2)
    assert torch.equal(batch["x"][:, 0], batch["y"] * 3)
    with pytest.raises(InputError, match="no array 'data'"):
        Feed(source("list.txt"))


def test_parquet_frames_of_raw_and_encoded_images():
    pixels = noise(4, 5, 3)
    Path("frame").mkdir()
    Path("frame/_SUCCESS").touch()
    for part, data in enumerate([bgr(pixels).tobytes(), png(pixels)]):
        table = pyarrow.table({"id": [f"i{part}"], "label": [str(part + 3)], "data": [data]})
        pyarrow.parquet.write_table(table, f"frame/part-0000{part}.snappy.parquet")
    feed = Feed(source("frame", shapes=((3, 4, 5),)))
    assert np.array_equal(whole(feed)["data"], [bgr(pixels)] * 2)
    assert whole(feed)["label"].tolist() == [3, 4]
    assert feed.ids(range(2)) == ["i0", "i1"]
