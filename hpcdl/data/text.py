"""Text to classify: `label<TAB>text` lines, a dictionary and a label list."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hpcdl.base.errors import InputError, suggest
from hpcdl.config.datasets import DataSource
from hpcdl.data.lines import LineFile, stream_lines
from hpcdl.data.order import Indices
from hpcdl.data.reader import Column, Reader
from hpcdl.data.scratch import local_file, writing

PADDING, UNKNOWN, FIRST_WORD = range(3)
DEFAULT_LENGTH = 128  # words a sample, where the net does not say
DEFAULT_DICTIONARY_SIZE = 20_000

_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_NO_TAB = "expected a label, a tab, then the text."


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower().replace("\u2019", "'"))


def write_dictionary(
    files: Iterable[Path], dictionary: str, labels: str, size: int = DEFAULT_DICTIONARY_SIZE
) -> tuple[int, list[str]]:
    """Keep the commonest words, so that their numbers stay below `size`.

    Returns how many words that is, and the labels.
    """
    counts: Counter[str] = Counter()
    names = set()
    for file in files:
        for number, line in stream_lines(file, "text file"):
            label, tab, text = line.partition("\t")
            if not tab or not label.strip():
                raise InputError(f"{file}:{number}: {_NO_TAB}")
            if not is_header(line):
                names.add(label.strip())
                counts.update(words_of(text))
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


class TextReader(Reader):
    """Tops: word numbers, the label, and an LSTM's `cont`.

    Short texts are padded in front, and `cont` is 0 up to and including the first word. So the
    last step is always the last word, and padding never reaches the state.
    """

    costly = True
    indexed = True

    def __init__(self, lines: LineFile, source: DataSource) -> None:
        self._lines = lines
        self._first = int(len(lines) > 0 and is_header(lines[0]))
        self._length = math.prod(source.shapes[0]) if source.shapes else DEFAULT_LENGTH
        self._words = read_numbering(source.dictionary, "dictionary", FIRST_WORD)
        self._labels = read_numbering(source.labels, "label list")
        self._labels_file = source.labels

    def __len__(self) -> int:
        return len(self._lines) - self._first

    def read(self, samples: Indices) -> list[Column]:
        numbers = np.full((len(samples), self._length), PADDING, np.float32)
        labels = np.empty(len(samples), np.float32)
        for row, index in enumerate((samples + self._first).tolist()):
            label, tab, text = self._lines[index].partition("\t")
            if label.strip() not in self._labels:
                problem = f"'{label[:40]}' is not in {self._labels_file}. "
                problem = problem + suggest(label[:40], self._labels) if tab else _NO_TAB
                raise InputError(f"{self._lines.place(index)}: {problem}")
            labels[row] = self._labels[label.strip()]
            if words := words_of(text)[: self._length]:
                numbers[row, -len(words) :] = [self._words.get(word, UNKNOWN) for word in words]
        continues = np.zeros(numbers.shape, np.float32)
        continues[:, 1:] = numbers[:, :-1] != PADDING
        return [numbers, labels, continues]


def is_header(line: str) -> bool:
    return len(line) < 20 and line.lower().split() == ["label", "text"]
