"""Ranks that take one AlexNet step, and print the bytes sent: by our count, and by the kernel's."""

import socket
import struct
import sys

import psutil
import torch

from hpcdl.config.solver import Solver
from hpcdl.config.training import model_source
from hpcdl.engines.join import joined
from hpcdl.nets.build import build_net
from hpcdl.train.strategy import Task
from hpcdl.train.synchronous import Synchronous

BYTES_RECEIVED_OFFSET = 128  # in Linux's struct tcp_info


def received_by_sockets():
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == "ESTABLISHED":
            with socket.fromfd(connection.fd, connection.family, connection.type) as ours:
                info = ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total


class Zeros:
    def starting_at(self, number, rows):
        yield {"data": torch.zeros(len(rows), 3, 227, 227), "label": torch.zeros(len(rows))}


if __name__ == "__main__":
    with joined() as engine:
        batch = int(sys.argv[2])
        shapes = {"data": (batch, 3, 227, 227), "label": (batch,)}
        net = build_net(model_source("alexnet", "TRAIN"), shapes)
        task = Task(
            net=net,
            solver=Solver(),
            engine=engine,
            parallel=sys.argv[1],
            batch_size=batch * engine.size,
            batches=Zeros(),
            rate=lambda iteration: 0.0,
        )
        list(Synchronous(task).steps(0, 1, lambda: False))
        engine.barrier()
        totals = engine.sum_numbers([engine.traffic.bytes_sent, received_by_sockets()])
        print(*(int(total / engine.size) for total in totals))
