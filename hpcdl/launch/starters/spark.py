"""Agents in the tasks of a Spark barrier stage, one an executor.

Spark names its hosts only once it has them, so the driver starts ahead of the supervisor. It
takes two calls on a private socket. `executors` learns the hosts, and hangs up to end the
application. The launcher, this module run with SOCKET TICKET, has the agents started.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hpcdl.base.errors import HpcdlError, InputError
from hpcdl.launch.starters.spark_application import Application

STOP_SECONDS = 30

_DRIVER = f"import sys\nfrom {__name__} import drive\ndrive(sys.argv[1], int(sys.argv[2]))\n"


def find_spark_submit() -> str:
    """A cluster's own Spark comes before pip's, whose version may differ."""
    homes = [os.environ.get("SPARK_HOME")]
    if (package := find_spec("pyspark")) and package.origin:
        homes.append(os.path.dirname(package.origin))
    found = [shutil.which("spark-submit", path=Path(home, "bin")) for home in homes if home]
    if program := next(filter(None, [*found, shutil.which("spark-submit")]), None):
        return program
    raise InputError("there is no Spark here. Set SPARK_HOME, or `pip install 'hpcdl[spark]'`.")


@contextmanager
def executors(application: Application, log: Path) -> Iterator[tuple[list[str], list[str]]]:
    """Hold the executors. Yields their hosts, and the launcher that starts an agent in each."""
    program = find_spark_submit()
    environment = dict(os.environ)
    if (home := Path(program).parent.parent).name == "pyspark":  # else it asks any Python for that
        environment["SPARK_HOME"] = str(home)
    if application.master.startswith("local"):
        environment.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    with tempfile.TemporaryDirectory(prefix="hpcdl-") as folder, log.open("ab") as output:
        script, address = Path(folder, "driver.py"), os.path.join(folder, "socket")
        script.write_text(_DRIVER)
        driver = subprocess.Popen(
            [program, *application.options(), script, address, str(application.num_executors)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the ranks, which need time to save
        )
        try:
            with _call(address, driver) as call:
                reply = _hear(call)
                if "hosts" not in reply:
                    driver.wait()
                    cause = _cause(log.read_text(errors="replace"))
                    raise HpcdlError(f"Spark gave no executors: {cause}\nIts log is {log}.")
                yield reply["hosts"], [sys.executable, "-m", __name__, address]
        finally:
            try:
                driver.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                driver.terminate()


def _call(address: str, driver: "subprocess.Popen[bytes]") -> socket.socket:
    """Unconnected if the driver ended first."""
    call = socket.socket(socket.AF_UNIX)
    try:
        while driver.poll() is None and call.connect_ex(address):
            time.sleep(0.1)
    except BaseException:
        driver.terminate()
        raise
    return call


def _say(call: socket.socket, **message: object) -> None:
    call.sendall(json.dumps(message).encode() + b"\n")


def _hear(call: socket.socket) -> dict[str, Any]:
    """Empty if the other side has gone."""
    with suppress(OSError, ValueError), call.makefile("rb") as stream:
        return dict(json.loads(stream.readline()))
    return {}


def _cause(text: str) -> str:
    """The last line of Spark's many that names an error, which is the innermost."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(Error|Exception)(:| in thread) ", line)]
    return (errors or lines or ["it said nothing"])[-1][:1000]


def drive(address: str, count: int) -> None:
    """The Spark driver's program."""
    from pyspark import SparkContext

    listener, contexts = socket.socket(socket.AF_UNIX), list[SparkContext]()
    listener.bind(address)
    listener.listen()
    listener.settimeout(STOP_SECONDS)
    owner = listener.accept()[0]
    listener.settimeout(None)

    def end_with_owner() -> None:
        _hear(owner)
        try:
            for context in contexts:
                context.stop()
        finally:
            os._exit(0)

    threading.Thread(target=end_with_owner, daemon=True).start()
    contexts.append(SparkContext())
    stage = contexts[0].parallelize(range(count), count).barrier()
    hosts = sorted(stage.mapPartitions(_name_host).collect())
    _say(owner, hosts=hosts)
    while True:
        with closing(listener.accept()[0]) as launcher:
            task, error = partial(_run_agent, hosts, _hear(launcher)["ticket"]), ""
            try:
                stage.mapPartitions(task).collect()
            except Exception as failure:  # py4j has classes of its own
                print(failure, flush=True)
                error = _cause(str(failure))
            with suppress(OSError):
                _say(launcher, error=error)


def _name_host(_: object) -> list[str]:
    return [os.uname().nodename]


def _run_agent(hosts: list[str], ticket: str, _: object) -> list[None]:
    from pyspark import BarrierTaskContext, SparkFiles

    task = BarrierTaskContext.get()
    here = task.allGather(os.uname().nodename)  # tasks need not land as in the first stage
    if sorted(here) != hosts:
        raise HpcdlError(f"Spark moved the executors to {', '.join(here)}. Run the command again.")
    index = sorted(range(len(here)), key=here.__getitem__).index(task.partitionId())
    environment = dict(os.environ)
    if gpus := task.resources().get("gpu"):
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(gpus.addresses))
    with tempfile.NamedTemporaryFile("w", prefix="hpcdl-") as file:  # only its owner can read it
        file.write(ticket)
        file.flush()
        agent = subprocess.run(
            [sys.executable, "-m", "hpcdl.launch.node.agent", file.name, str(index)],
            cwd=SparkFiles.getRootDirectory(),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    if agent.returncode:
        raise HpcdlError(f"the agent on {hosts[index]} ended: {_cause(agent.stderr)}")
    return []


def _launch(address: str, ticket_file: str) -> str | None:
    """Lasts as long as the agents. Returns what went wrong."""
    with socket.socket(socket.AF_UNIX) as call:
        with suppress(OSError):
            call.connect(address)
            _say(call, ticket=Path(ticket_file).read_text())
        return _hear(call).get("error", "the Spark driver has ended") or None


if __name__ == "__main__":
    sys.exit(_launch(*sys.argv[1:]))
