"""A ProxyCommand that a test can cut: `relay.py FOLDER`, in the network of the sshd.

It writes its pid in FOLDER/relay.pid, and refuses to start while FOLDER/down exists. It ends once
as many more bytes have passed as FOLDER/cut-after says, and deletes that file.
"""

import os
import select
import socket
import sys
from pathlib import Path

folder = Path(sys.argv[1])
if (folder / "down").exists():
    sys.exit("the network is down")
(folder / "relay.pid").write_text(str(os.getpid()))
server = socket.create_connection(("127.0.0.1", 22))
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
limit, passed = folder / "cut-after", 0
while True:
    source = select.select([0, server], [], [])[0][0]
    if not (data := os.read(0, 1 << 16) if source == 0 else server.recv(1 << 16)):
        break
    if limit.exists() and (passed := passed + len(data)) > int(limit.read_text()):
        limit.unlink()
        break
    if source == 0:
        server.sendall(data)
    else:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
