import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.base.errors import InputError
from hpcdl.config.labels import labelled_images
from hpcdl.data.lines import stream_lines


def read(raw):
    Path("labels").write_bytes(raw)
    return list(labelled_images(stream_lines(Path("labels"), "labels file"), "labels"))


@given(
    rows=st.lists(
        st.tuples(
            st.from_regex(r'[a-zé][a-z0-9é ,;/."]{0,12}\.(png|JPEG)', fullmatch=True),
            st.integers(0, 999).map(str),
        ),
        min_size=1,
        max_size=4,
    ),
    separator=st.sampled_from(",;\t "),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\r\n\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    header=st.integers(0, 2),
    prefix=st.sampled_from(["", "Ankle boot "]),
)
def test_what_a_spreadsheet_saves_reads_back(rows, separator, line_end, encoding, header, prefix):
    rows = [(name, prefix + label) for name, label in rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end)
    writer.writerows([("file name", "label")] * header + rows)
    assert read(text.getvalue().encode(encoding)) == rows


def test_a_stray_word_does_not_turn_numbers_into_class_names():
    with pytest.raises(InputError, match="labels:2: the label is 'n/a'"):
        read(b"a.png,1\nb.png,n/a\n")


def test_typed_forms():
    typed = b"# made by hand\nmy cat 2.jpg   3\n b.png , 4.0,,\n5,c.png\nno_suffix 6"
    assert read(typed) == [
        ("my cat 2.jpg", "3"),
        ("b.png", "4"),
        ("c.png", "5"),
        ("no_suffix", "6"),
    ]


@pytest.mark.parametrize("line", ["b.png", "b.png 1 2", "b.png 1 0", "b.png,1,train", "b.png 0.5"])
def test_a_bad_line_is_named(line):
    with pytest.raises(InputError, match="labels:2: expected an image's name and one label"):
        read(f"a.png 0\n{line}\n".encode())


@pytest.mark.parametrize(
    "table",
    [
        "file,label,checked_by\na.png,cat,ann\nb.png,dog,bob",
        'Pets, May 2024\n\nnote;Class ID;path\n"one;\ntwo";cat;a.png\n;dog;b.png',
        ",bild,tier\n0,a.png,cat\n1,b.png,dog",
        "Labels for run 3\nbild\ttier\na.png\tcat\nb.png\tdog",
        '"tier","bild"\n"cat","a.png"\n"tier","bild"\n"dog","b.png"',
        "file label checked_by\na.png cat ann\nb.png dog bob",
        "# mask,file,label\nm.png,a.png,cat\nn.png,b.png,dog",
        ",a.png,cat,\n,b.png,dog,",
    ],
)
def test_a_table_gives_its_label_column(table):
    assert read(table.encode()) == [("a.png", "cat"), ("b.png", "dog")]


def test_names_without_a_suffix_are_no_header():
    assert read(b"label,id\ncat,img_1\ndog,img_2") == [("img_1", "cat"), ("img_2", "dog")]
    assert read(b"img_1,cat\nimg_2,dog") == [("img_1", "cat"), ("img_2", "dog")]


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ("a.png,cat,ann\nb.png,dog,bob", "labels:1: the class could be column 2 or column 3"),
        ("file,species,by\na.png,cat,ann", "labels:2: the class could be 'species' or 'by'"),
        ("file,class,target\na.png,cat,1", "the class could be 'class' or 'target'"),
        ("a.png,cat\nb.png,dog,bob", "labels:2: expected"),
        ("a.png 0 train\nb.png 1 test", "labels:1: expected"),
        ('a.png,"cat\nb.png,dog', "labels:1: a quote is never closed"),
    ],
)
def test_an_ambiguous_table_is_refused(table, problem):
    with pytest.raises(InputError, match=problem):
        read(table.encode())


def test_numbers_are_numbers_however_they_are_written():
    text = "a.png 3.000000000000000000e+00\nb.png 1.2E+01\nc.png 0E+00\nd.png \uff17\n"
    assert [label for _, label in read(text.encode())] == ["3", "12", "0", "7"]
    with pytest.raises(InputError, match="labels:1"):
        read(b"a.png 2.5e+00\n")
