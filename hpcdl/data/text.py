"""Text to classify: `label<TAB>text` lines, a dictionary and a label list."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from hpcdl.base.errors import InputError, suggest
from hpcdl.config.cells import warn_of_case
from hpcdl.config.datasets import DataSource
from hpcdl.data.lines import LineFile, stream_lines
from hpcdl.data.order import Indices
from hpcdl.data.reader import Column, Reader
from hpcdl.data.scratch import local_file, writing
from hpcdl.data.text_columns import SURVEYED_LINES, TextColumns, find_columns

PADDING, UNKNOWN, FIRST_WORD = range(3)
DEFAULT_LENGTH = 128  # words a sample, where the net does not say
DEFAULT_DICTIONARY_SIZE = 20_000

_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_NO_TAB = "expected a label, a tab, then the text, all on one line."


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower().replace("\u2019", "'"))


def write_dictionary(
    files: Iterable[Path],
    dictionary: str,
    labels: str,
    size: int = DEFAULT_DICTIONARY_SIZE,
    *,
    is_split: bool = False,
) -> tuple[int, list[str]]:
    """Keep the commonest words, so that their numbers stay below `size`.

    Returns how many words that is, and the labels. Parts that `split` wrote have no header.
    """
    counts: Counter[str] = Counter()
    names = set()
    for file in files:
        lines = stream_lines(file, "text file")
        head = list(islice(lines, SURVEYED_LINES))
        texts = [line for _, line in head]
        columns = TextColumns() if is_split else find_columns(texts, str(file))
        for number, line in chain(head[columns.skipped :], lines):
            if line in texts[: columns.skipped]:
                raise InputError(f"{file}:{number}: the header comes again. Remove this one.")
            label, text = columns.entry(line)
            if "\t" not in line or not label:
                raise InputError(f"{file}:{number}: {_NO_TAB}")
            names.add(label)
            counts.update(words_of(text))
    warn_of_case(names, labels)
    kept = sorted(counts, key=lambda word: (-counts[word], word))[: size - FIRST_WORD]
    ordered = sorted(names, key=lambda name: name.zfill(20) if name.isdigit() else name)
    for location, entries in ((dictionary, kept), (labels, ordered)):
        with writing(location) as path:
            path.write_text("".join(f"{entry}\n" for entry in entries), encoding="utf-8")
    return len(kept), ordered


def read_numbering(location: str, what: str, first: int = 0) -> dict[str, int]:
    """A file's entries, numbered in order. What follows a tab, such as a count, is ignored."""
    numbering: dict[str, int] = {}
    for number, (_, line) in enumerate(stream_lines(local_file(location), what), first):
        numbering.setdefault(line.strip().partition("\t")[0].strip(), number)
    return numbering


def read_numberings(source: DataSource) -> tuple[dict[str, int], dict[str, int]]:
    """Of the words and of the labels."""
    words = read_numbering(source.dictionary, "dictionary", FIRST_WORD)
    return words, read_numbering(source.labels, "label list")


def columns_of(lines: LineFile, classes: Collection[str] = ()) -> TextColumns:
    head = [lines[index] for index in range(min(len(lines), SURVEYED_LINES))]
    return find_columns(head, lines.name, classes)


class TextReader(Reader):
    """Tops: word numbers, the label, and an LSTM's `cont`.

    Short texts are padded in front, and `cont` is 0 up to and including the first word. So the
    last step is always the last word, and padding never reaches the state.
    """

    costly = True
    indexed = True

    def __init__(
        self,
        lines: LineFile,
        source: DataSource,
        numberings: tuple[dict[str, int], dict[str, int]] | None = None,
        *,
        is_split: bool = False,
    ) -> None:
        self._lines = lines
        self._length = math.prod(source.shapes[0]) if source.shapes else DEFAULT_LENGTH
        self._words, self._labels = numberings or read_numberings(source)
        self._labels_file = source.labels
        self._columns = TextColumns() if is_split else columns_of(lines, self._labels)
        self._first = self._columns.skipped

    def release(self) -> bool:
        self._lines.release()
        return True

    def __len__(self) -> int:
        return len(self._lines) - self._first

    def read(self, samples: Indices) -> list[Column]:
        numbers = np.full((len(samples), self._length), PADDING, np.float32)
        labels = np.empty(len(samples), np.float32)
        for row, index in enumerate((samples + self._first).tolist()):
            line = self._lines[index]
            label, text = self._columns.entry(line)
            if label not in self._labels:
                problem = f"'{label[:40]}' is not in {self._labels_file}. "
                problem = problem + suggest(label[:40], self._labels) if text else _NO_TAB
                raise InputError(f"{self._lines.place(index)}: {problem}")
            labels[row] = self._labels[label]
            if words := words_of(text)[: self._length]:
                numbers[row, -len(words) :] = [self._words.get(word, UNKNOWN) for word in words]
        continues = np.zeros(numbers.shape, np.float32)
        continues[:, 1:] = numbers[:, :-1] != PADDING
        return [numbers, labels, continues]


def is_header(line: str) -> bool:
    """The plainest header. `find_columns` knows the others."""
    return len(line) < 20 and line.lower().split() == ["label", "text"]
