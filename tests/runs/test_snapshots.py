import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save

from hpcdl.base.errors import HpcdlError
from hpcdl.runs import snapshots
from hpcdl.runs.directory import RunDir


@pytest.fixture
def run(tmp_path):
    return RunDir(tmp_path)


def write(run, iteration, **facts):
    header = snapshots.metadata({"iteration": iteration, **facts})
    return snapshots.write(run, iteration, save({"w": np.arange(8.0)}, header))


def test_a_snapshot_is_a_plain_safetensors_file(run):
    path = write(run, 7)
    assert load_file(path)["w"].tolist() == list(range(8))
    assert snapshots.newest_whole(run) == (path, {"format": 1, "iteration": 7})
    assert snapshots.is_snapshot(path)
    path.write_bytes(save({"w": np.arange(8.0)}))
    assert not snapshots.is_snapshot(path)


@given(st.data(), st.booleans())
def test_any_cut_or_flipped_bit_is_noticed(run, data, cut):
    path = write(run, 1)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content[:place] if cut else content)
    with pytest.raises(snapshots.DamagedSnapshotError):
        snapshots.verified_facts(path)


def test_pruning_goes_by_number_and_spares_no_damaged_file_for_a_good_one(run):
    assert (snapshots.newest_iteration(run), snapshots.newest_whole(run)) == (0, None)
    for iteration in (9, 10, 100):
        write(run, iteration)
    snapshots.prune(run, 0)
    assert list(snapshots.listing(run)) == [9, 10, 100]
    snapshots.path_of(run, 100).write_bytes(b"")
    assert snapshots.newest_whole(run)[1]["iteration"] == 10
    snapshots.prune(run, 1)
    assert list(snapshots.listing(run)) == [10]


def test_a_run_with_only_damaged_snapshots_does_not_start_again_silently(run):
    write(run, 5).write_bytes(b"x")
    for _ in range(2):
        with pytest.raises(HpcdlError, match="every snapshot"):
            snapshots.newest_whole(run)


def test_a_newer_format_is_not_taken_for_damage(run):
    write(run, 5, format=99)
    with pytest.raises(HpcdlError, match="newer hpcdl"):
        snapshots.newest_whole(run)
