"""For the test: records the samples that are trained on, and is slow until it is told to hurry."""

import os
import time

STEPS = int(os.environ.get("STEPS", 120))


def seen(numbers):
    with open("seen.txt", "a") as file:
        file.writelines(f"{number}\n" for number in numbers)
    time.sleep(0 if os.path.exists("hurry") else 0.5)
