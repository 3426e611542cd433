"""Write 28x28 images of handwritten digits to FOLDER/{train,test}/CLASS/N.png.

They are scikit-learn's copy of Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits",
from the UCI Machine Learning Repository, enlarged from 8x8.
"""

import argparse
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

TRAINING_IMAGES = 1500
CLASSES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
top = parser.parse_args().folder

digits = load_digits()
for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    folder = top / ("train" if number < TRAINING_IMAGES else "test") / CLASSES[digit]
    folder.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray((pixels * 255 / 16).astype("uint8"))
    image.resize((28, 28), Image.Resampling.BILINEAR).save(folder / f"{number}.png")
print(f"Wrote {len(digits.images):,} images to {top}")
