"""Caffe's streams as torch's packed sequences, so that one call of cuDNN runs a whole LSTM.

A stream starts anew wherever `cont` is 0, which cuDNN cannot do. So each stretch between two such
starts becomes a sequence of its own.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Packing(NamedTuple):
    """Sequences are numbered from the longest down. A place is `time * streams + stream`."""

    batch_sizes: Tensor  # by step, how many sequences are that long. It stays on the host
    places: Tensor  # of each packed row
    rows: Tensor  # the inverse: the packed row of each place
    origins: Tensor  # by sequence, the stream whose first state it takes; `streams` for zeros
    lasts: Tensor  # by stream, its last sequence


def packing_of(cont: Tensor, device: torch.device) -> Packing | None:
    """`cont` is (time, streams), on the host. None if it holds anything but 0 and 1."""
    flags = cont.detach().t().numpy()
    if not np.isin(flags, (0, 1)).all():
        return None
    streams, steps = flags.shape
    is_start = flags == 0
    is_start[:, 0] = True
    starts = np.flatnonzero(is_start)  # stream after stream
    lengths = np.diff(starts, append=flags.size)
    order = np.argsort(-lengths, kind="stable")
    stream, time = np.divmod(starts[order], steps)
    batch_sizes = np.bincount(lengths)[:0:-1].cumsum()[::-1].copy()
    firsts = time * streams + stream
    places = np.concatenate([firsts[:size] + n * streams for n, size in enumerate(batch_sizes)])
    origins = np.where(flags[stream, time] == 1, stream, streams)
    lasts = np.argsort(order)[is_start.sum(1).cumsum() - 1]
    indices = map(torch.from_numpy, (places, np.argsort(places), origins, lasts))
    moved = (x.to(device, non_blocking=True) for x in indices)
    return Packing(torch.from_numpy(batch_sizes), *moved)


def packed_lstm(
    x: Tensor, packing: Packing, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The hidden states of `x`, which is (time, streams, inputs), and each stream's last states.

    `weights` are the input's, the hidden state's and the bias, in Caffe's order of gates.
    """
    steps, streams, _ = x.shape
    reordered = []
    for weight in weights:
        write, forget, read, cell = weight.chunk(4)
        reordered.append(torch.cat([write, forget, cell, read]))
    reordered.append(torch.zeros_like(reordered[-1]))  # torch has a second bias
    firsts = [torch.cat([s, torch.zeros_like(s[:1])])[packing.origins][None] for s in states]
    rows = x.flatten(0, 1).index_select(0, packing.places)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        hidden, *ends = torch.lstm(
            rows,
            packing.batch_sizes,
            firsts,
            reordered,
            True,
            1,
            0.0,
            torch.is_grad_enabled(),
            False,
        )
    hidden = hidden.index_select(0, packing.rows).view(steps, streams, -1)
    return hidden, [end[0].index_select(0, packing.lasts) for end in ends]
