"""What the stand-ins share. Each is run as `python NAME.py STATE COMMAND ARG...`.

Jobs really run, at once, on hosts named node01, node02, ... of 8 cores and 64 GB.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE, COMMAND, ARGUMENTS = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
HOSTS = [f"node{n + 1:02d}" for n in range(int(os.environ.get("FAKE_NODES", 2)))]
CORES = int(os.environ.get("FAKE_CORES", 8))


def refuse(message, status=255):
    print(message, file=sys.stderr)
    sys.exit(status)


def options_of(script, prefix, arguments, switches):
    """Each option's values, from the directives and then the command line; and the other words."""
    lines = [line[len(prefix) :] for line in script.splitlines() if line.startswith(prefix)]
    options, others, words = {}, [], iter([*shlex.split(" ".join(lines)), *arguments])
    for word in words:
        if word.startswith("-"):
            options.setdefault(word, []).append("" if word in switches else next(words))
        else:
            others.append(word)
    return options, others


def on(host, command):
    """On a test cluster's host, but outside its PID namespace, from which no other is in reach."""
    if not (cluster := os.environ.get("FAKE_ON")):
        return command
    init = Path(cluster, "hosts", f"{host}.pid").read_text().strip()
    names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', f"{cluster}/etc/hosts"]
    return ["nsenter", "-t", init, "-u", "-n", "unshare", "-m", *names, *command]


def jobs(number=None):
    pattern = f"{number}[.[]*json" if number else "*.json"
    return {path.stem: json.loads(path.read_text()) for path in sorted(STATE.glob(pattern))}


def save(key, **job):
    (STATE / f"{key}.{os.getpid()}").write_text(json.dumps(job))
    (STATE / f"{key}.{os.getpid()}").rename(STATE / f"{key}.json")


def live_numbers():
    live = (key for key, job in jobs().items() if job["state"] != "ended")
    return list(dict.fromkeys(key.partition("[")[0] for key in live))


def details(number):
    """What a long listing says of the job, beyond its state."""
    file = STATE / f"{number}.details"
    return file.read_text() if file.exists() else ""


def new_job(script, details):
    number = str(101 + len(list(STATE.glob("*.sh"))))
    (STATE / f"{number}.sh").write_text(script)
    (STATE / f"{number}.details").write_text(details)
    return number


def start(number, index, variables, verdict, *, requeue_on=None, umask=-1):
    """`verdict()` is True to run the job, False to delete it, and None to go on waiting."""
    key = f"{number}[{index}]" if index else number
    killed, requeued = STATE / f"{key}.killed", STATE / f"{key}.requeued"

    def is_due():
        while not killed.exists() and (verdict() is None or (STATE / "closed").exists()):
            time.sleep(0.1)
        return verdict() and not killed.exists()

    save(key, state="waiting")
    if os.fork():
        return
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a submitter in the background ignores it
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    status = None
    while is_due():
        requeued.unlink(missing_ok=True)
        command = on("node01", ["bash", str(STATE / f"{number}.sh")])
        environment = os.environ | variables | {"FAKE_IN_JOB": "1"}
        job = subprocess.Popen(command, env=environment, start_new_session=True, umask=umask)
        save(key, state="running", pid=job.pid)
        status = job.wait()
        if status != requeue_on and not requeued.exists():
            break
        save(key, state="waiting")
    save(key, state="ended", status=status, killed=killed.exists())
    os._exit(0)


def kill(key, number=signal.SIGTERM, mark="killed"):
    """False if there is no such job any more."""
    job = jobs(key.partition("[")[0]).get(key, {"state": "ended"})
    if job["state"] != "ended":
        (STATE / f"{key}.{mark}").touch()
    if job["state"] == "running":
        os.killpg(job["pid"], number)
    return job["state"] != "ended"


def main(commands):
    with (STATE / "calls").open("a") as calls:
        calls.write(f"{COMMAND}\n")
    commands[COMMAND]()
