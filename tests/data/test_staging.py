"""Parts copied to a node's scratch folder, from a shared file system or from a URL."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.data.feed import Feed
from hpcdl.data.order import rank_slice
from hpcdl.data.scratch import local_file, writing
from tests.data.samples import GOLDENS, invoke, source, take, whole

LMDB = GOLDENS / "train_lmdb"


@pytest.mark.parametrize(("parts", "nodes", "copies"), [(4, 2, 2), (2, 4, 1)])
def test_each_node_copies_only_its_parts(parts, nodes, copies, monkeypatch):
    invoke("data", "split", LMDB, "parts", "--parts", parts)
    staged = replace(source("parts", shuffle=True), stage=True)
    options = {"seed": 2, "global_batch": 8}
    expected = take(Feed(staged), 24, **options)["data"].view(24, 8, -1)
    for epoch in expected.split(12):
        assert len(epoch.flatten(0, 1).unique(dim=0)) == 96
    for node in range(nodes):
        monkeypatch.setenv("HPCDL_SCRATCH", f"node{node}")
        monkeypatch.setenv("RANK", str(node))
        monkeypatch.setenv("WORLD_SIZE", str(nodes))
        rows = rank_slice(8, node, nodes)
        ours = take(Feed(staged), 24, rows=rows, **options)["data"].view(24, len(rows), -1)
        assert torch.equal(ours, expected[:, rows.start : rows.stop])
        assert len(list(Path(f"node{node}").rglob("data.mdb"))) == copies


def test_ranks_share_one_copy_and_the_last_removes_it(scratch):
    Path("file").write_text("data")
    script = (
        "from hpcdl.data.scratch import local_file\n"
        "print(local_file('file', stage=True), flush=True); input()"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    ranks = [subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) for _ in "ab"]
    (copy,) = {Path(rank.stdout.readline().strip()) for rank in ranks}
    log = ranks[0].communicate("\n")[1]
    assert copy.read_text() == "data"
    log += ranks[1].communicate("\n")[1]
    assert log.count("staging") == 1
    assert not copy.exists()


@pytest.mark.parametrize("lists", [True, False])
def test_parts_over_http_are_fetched_when_needed_and_retried(server, lists):
    invoke("data", "split", LMDB, "set.v2", "--parts", 3)
    server.lists, server.failures = lists, [503, 500]
    feed = Feed(source(f"{server.url}/set.v2"))
    assert len(list(Path("scratch").rglob("data.mdb"))) == 1
    assert torch.equal(whole(feed)["data"], whole(source(LMDB))["data"])


def test_http_failures_are_explained(server):
    with pytest.raises(InputError, match="does not exist"):
        Feed(source(f"{server.url}/nothing"))
    server.failures = [403] * 20
    with pytest.raises(InputError, match="credentials"):
        local_file(f"{server.url}/file")
    server.failures = [503] * 20
    with pytest.raises(HpcdlError, match="status 503"):
        local_file(f"{server.url}/file")


def test_s3_holds_parts_and_outputs(s3):
    invoke("data", "split", LMDB, "s3://data/sets/train", "--parts", 2)
    assert torch.equal(whole(source("s3://data/sets/train"))["data"], whole(source(LMDB))["data"])
    with writing("s3://data/out.vw") as path:
        path.write_text("1 | a\n")
    assert len(Feed(source("s3://data/out.vw"))) == 1
    with pytest.raises(InputError, match="does not exist"):
        Feed(source("s3://data/sets/test"))
    with pytest.raises(InputError, match="no such bucket"), writing("s3://other/x") as path:
        path.write_text("x")
