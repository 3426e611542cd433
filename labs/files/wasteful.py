"""Holds 200 MiB, and mostly waits for a slow disk. It takes argv[1] steps."""

import sys
import time


def read_batch():
    time.sleep(0.09)


def train_step():
    sum(range(500_000))


model = bytearray(b"x") * (200 << 20)
print("Training")
for _ in range(int(sys.argv[1])):
    read_batch()
    train_step()
