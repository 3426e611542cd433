"""One encoding for a whole file, through each of the three readers."""

import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcdl.base.text import read_text, strip_ansi
from hpcdl.config.layouts import find_layout
from hpcdl.data.lines import LineFile, stream_lines
from tests.data.samples import scratch  # noqa: F401

BLOCK_BYTES = 32 << 10
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
READERS = {
    "whole": lambda path: read_text(path, "file").rstrip("\n").split("\n"),
    "streamed": lambda path: [line for _, line in stream_lines(path, "file")],
    "indexed": lambda path: list(
        map((file := LineFile(path, str(path))).__getitem__, range(len(file)))
    ),
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def saved(raw):
    Path("file").write_bytes(raw)
    return Path("file")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("form", ["{}", "caf{}", "a{}b 1\n", "ID3{}", "# coding: cp1252\nx{}\n"])
def test_a_single_letter_is_enough(encoding, form):
    for letter in bytes(range(128, 256)).decode("cp1252", "ignore"):
        text = form.format(letter)
        assert read_text(saved(text.encode(encoding)), "file") == text


@given(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
)
@example("Øß😀\x1b[0m中", "utf-16-le")
def test_any_unicode_reads_back(text, encoding):
    bom = "" if encoding == "utf-8" else "\ufeff"
    assert read_text(saved((bom + text).encode(encoding)), "file") == text


@each_reader
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("shift", [-2, -1, 0])
def test_the_only_accent_may_come_late_and_end_a_block(read, encoding, shift):
    lines = ["a" * (10 * BLOCK_BYTES + shift - 1), "é" + "b" * BLOCK_BYTES]
    assert read(saved("\n".join(lines).encode(encoding))) == lines


@each_reader
def test_a_line_of_cp1252_that_is_also_utf8_follows_its_file(read):
    lines = ["JOSÉ\u2019s", "café", "naïve"]
    assert read(saved("\n".join(lines).encode("cp1252"))) == lines


@each_reader
@pytest.mark.parametrize("shift", range(3))
def test_the_sample_may_end_inside_a_character(read, shift):
    lines = ["a" * shift + "中" * 100_000]
    assert read(saved(lines[0].encode())) == lines


@pytest.mark.parametrize("reader", ["streamed", "indexed"])
def test_data_that_is_not_utf8_is_named(reader, capsys):
    READERS[reader](saved("pos\tcafé\n".encode()))
    assert capsys.readouterr().err == ""
    READERS[reader](saved("pos\tcafé\n".encode() + b"neg\tth\xe9\n"))
    assert "file is not valid UTF-8, so it is read as cp1252" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_large_file_streams_in_bounded_memory(encoding):
    line = "pos\t" + "café " * 200
    read_text(saved(line.encode(encoding)), "file")  # the library loads its tables
    path = saved(gzip.compress(f"{line}\n".join([""] * 10_001).encode(encoding), 1))
    tracemalloc.start()
    try:
        assert sum(text == line for _, text in stream_lines(path, "file")) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_list_of_hdf5_files_is_recognised(encoding):
    Path("é.h5").touch()
    layout = find_layout(str(saved("é.h5\n".encode(encoding)).absolute()))
    assert (layout.kind, layout.parts) == ("hdf5", (str(Path("é.h5").absolute()),))


def test_ascii_does_not_pay_for_the_library():
    code = (
        "import pathlib, sys; from hpcdl.base.text import read_text\n"
        "print(read_text(pathlib.Path('file'), 'file'), 'chardet' in sys.modules)"
    )
    saved(b"plain")
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "plain False\n"


def test_ansi_codes_are_stripped():
    assert strip_ansi("\x1b[1;31mred\x1b[0m \x1b[?25l\x1b[2K\x1b[38:5:1m[ok]") == "red [ok]"
    assert strip_ansi(b"\x1b[32m\xff\x1b[0m") == b"\xff"
