import os
from pathlib import Path

import pytest

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.base.files import make_folder, replacing, write_text


def test_a_folder_appears_only_when_it_is_whole():
    make_folder(parent := Path("parent"), "--output")
    with pytest.raises(HpcdlError, match=r"cannot write parent/out: full\. Make room\."):  # noqa: SIM117
        with replacing(parent / "out", fix="Make room.") as aside:
            (aside / "inner").mkdir(parents=True)
            raise OSError(28, "full")
    assert os.listdir(parent) == []
    with replacing(parent / "out") as aside:
        (aside / "inner").mkdir(parents=True)
        assert not (parent / "out").exists()
    assert (os.listdir(parent), os.listdir(parent / "out")) == (["out"], ["inner"])


def test_a_file_in_the_way_gets_one_message():
    assert [make_folder(Path("a/b"), "--output") for _ in range(2)] == [True, False]
    Path("file").touch()
    with pytest.raises(InputError, match=r"cannot create file: .* with --output"):
        make_folder(Path("file"), "--output")
    with pytest.raises(HpcdlError, match="cannot write file/x: Not a directory"):
        write_text(Path("file/x"), "")
