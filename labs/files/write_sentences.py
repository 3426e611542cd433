"""Write sentences from the docstrings of two standard packages to FOLDER/{train,test}.{tsv,vw}."""

import argparse
import ast
import random
import re
import sysconfig
from pathlib import Path

VW_LABELS = {"email": 1, "asyncio": -1}
TEST_SENTENCES = 200


def sentences_of(package):
    for file in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                text = " ".join((ast.get_docstring(node) or "").split())
                yield from (part for part in text.split(". ") if len(part.split()) >= 4)


def features(sentence):
    return re.findall("[a-z]+", sentence.lower())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)

samples = sorted({(package, text) for package in VW_LABELS for text in sentences_of(package)})
random.Random(0).shuffle(samples)
for half, chosen in {"test": samples[:TEST_SENTENCES], "train": samples[TEST_SENTENCES:]}.items():
    tsv = [f"{package}\t{text}\n" for package, text in chosen]
    vw = [f"{VW_LABELS[package]} |words {' '.join(features(text))}\n" for package, text in chosen]
    (folder / f"{half}.tsv").write_text("".join(tsv), encoding="utf-8")
    (folder / f"{half}.vw").write_text("".join(vw), encoding="utf-8")

share = sum(package == "email" for package, _ in samples) / len(samples)
print(f"{len(samples):,} sentences; the commoner class is {max(share, 1 - share):.2f} of them")
