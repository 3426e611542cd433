"""Stand-ins for IBM LSF 10.1 and PBS Pro, which cannot be installed: `fake STATE COMMAND ARG...`.

Replies follow the manuals. Jobs really run, at once, on hosts named node01, node02, ...
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

STATE, COMMAND, ARGUMENTS = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
NODES, CORES = 64, 16


def refuse(message, status=255):
    print(message, file=sys.stderr)
    sys.exit(status)


def directives(script, prefix):
    lines = [line[len(prefix) :] for line in script.splitlines() if line.startswith(prefix)]
    options = {}
    for word in shlex.split(" ".join(lines)):
        if word.startswith("-"):
            values = options.setdefault(word, [])
        else:
            values.append(word)
    return options


def on(host, command):
    """On a test cluster's host, but outside its PID namespace, from which no other is in reach."""
    if not (cluster := os.environ.get("FAKE_ON")):
        return command
    init = Path(cluster, "hosts", f"{host}.pid").read_text().strip()
    names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', f"{cluster}/etc/hosts"]
    return ["nsenter", "-t", init, "-u", "-n", "unshare", "-m", *names, *command]


def jobs():
    return {path.stem: json.loads(path.read_text()) for path in STATE.glob("*.json")}


def save(key, **job):
    (STATE / f"{key}.part").write_text(json.dumps(job))
    (STATE / f"{key}.part").rename(STATE / f"{key}.json")


def new_job(script):
    number = str(101 + len(list(STATE.glob("*.sh"))))
    (STATE / f"{number}.sh").write_text(script)
    return number


def start(number, index, variables, *, after=(), requeue_on=None):
    key = f"{number}[{index}]" if index else number
    save(key, state="waiting")
    if os.fork():
        return
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    while any(jobs()[other]["state"] != "ended" for other in after):
        time.sleep(0.2)
    status = 1
    while not any(jobs()[other]["status"] for other in after):
        command = on("node01", ["bash", str(STATE / f"{number}.sh")])
        job = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
        save(key, state="running", pid=job.pid)
        status = job.wait()
        if status != requeue_on or (STATE / f"{key}.killed").exists():
            break
    save(key, state="ended", status=status, killed=(STATE / f"{key}.killed").exists())
    os._exit(0)


def kill(key):
    job = jobs().get(key, {"state": "ended"})
    if job["state"] == "running":
        (STATE / f"{key}.killed").touch()
        os.killpg(job["pid"], signal.SIGTERM)
    return job["state"] != "ended"


def bsub():
    if ARGUMENTS:
        refuse("The directives of a script are read from standard input only.")
    options = directives(script := sys.stdin.read(), "#BSUB")
    if options.get("-q", ["normal"]) != ["normal"]:
        refuse(f"{options['-q'][0]}: No such queue. Job not submitted.")
    if not re.fullmatch(r"(\d+:)?\d+", options["-W"][0]):
        refuse(f"{options['-W'][0]}: Bad RUNLIMIT specification. Job not submitted.")
    slots, tile = int(options["-n"][0]), int(re.search(r"ptile=(\d+)", str(options["-R"]))[1])
    if slots // tile > NODES:
        refuse("Too many tasks requested. Job not submitted.")
    number, hosts = new_job(script), [f"node{n + 1:02d}" for n in range(slots // tile)]
    (STATE / f"{number}.hosts").write_text("".join(f"{host}\n" * tile for host in hosts))
    variables = {"LSB_JOBID": number, "LSB_DJOB_HOSTFILE": str(STATE / f"{number}.hosts")}
    variables["LSB_MCPU_HOSTS"] = "".join(f"{host} {tile} " for host in hosts)
    if len(every_slot := " ".join(host for host in hosts for _ in range(tile))) <= 4096:
        variables["LSB_HOSTS"] = every_slot
    print("Notice: 2 of your 500 hours are used.")
    print(f"Job <{number}> is submitted to default queue <normal>.", flush=True)
    array = re.search(r"\[1-(\d+)\]", options["-J"][0])
    for index in range(1, int(array[1]) + 1) if array else [0]:
        after = re.findall(r"done\((.+?)\)", str(options.get("-w")))
        requeue_on = int(options.get("-Q", [-1])[0])
        own = variables | {"LSB_JOBINDEX": str(index)}
        start(number, index, own, after=after, requeue_on=requeue_on)


def bjobs():
    fields, records = ARGUMENTS[1].upper().split(), []
    for number in ARGUMENTS[3:]:
        own = {key: job for key, job in jobs().items() if key.partition("[")[0] == number}
        if not own:
            records.append({"JOBID": number, "ERROR": f"Job <{number}> is not found"})
        for key, job in own.items():
            ended = "EXIT" if job.get("status") else "DONE"
            known = {
                "JOBID": number,
                "JOBINDEX": key.partition("[")[2].rstrip("]") or "0",
                "STAT": {"waiting": "PEND", "running": "RUN", "ended": ended}[job["state"]],
                "EXIT_REASON": "TERM_OWNER: job killed by owner" * job.get("killed", False),
            }
            records.append({field: known.get(field, "") for field in fields})
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}))


def bkill():
    for key in ARGUMENTS:
        if not kill(key):
            refuse(f"Job <{key}>: Job has already finished")
        print(f"Job <{key}> is being terminated")


def blaunch():
    host, *words = ARGUMENTS
    if host not in os.environ.get("LSB_MCPU_HOSTS", "").split():
        refuse(f"blaunch: {host} is not a host of this job")
    command = on(host, ["sh", "-c", " ".join(words)])  # as rsh does, which it replaces
    os.execvp(command[0], command)


def qsub():
    options = directives(script := Path(ARGUMENTS[-1]).read_text(), "#PBS")
    nodes, cores = re.search(r"select=(\d+):ncpus=(\d+)", str(options["-l"])).groups()
    if int(nodes) > NODES:
        refuse("qsub: Job violates queue and/or server resource limits", 188)
    number = new_job(script)
    (STATE / f"{number}.hosts").write_text("".join(f"node{n + 1:02d}\n" for n in range(int(nodes))))
    variables = {"PBS_NODEFILE": str(STATE / f"{number}.hosts"), "NCPUS": cores}
    print(f"{number}{'[]' * ('-J' in options)}.server", flush=True)
    os.chdir("/")
    last = int(re.match(r"1-(\d+)", options["-J"][0])[1]) if "-J" in options else 0
    for index in range(1, last + 1) or [0]:
        after = re.findall(r":([\d\[\]]+)\.server", str(options.get("-W")))
        start(number, index, variables | {"PBS_ARRAY_INDEX": str(index)}, after=after)


def qstat():
    if "-Q" in ARGUMENTS:
        limits = {"resources_max": {"walltime": "24:00:00"}, "resources_min": {"nodect": 2}}
        print(json.dumps({"Queue": {"workq": limits}}))
        return
    if "-x" in ARGUMENTS:
        refuse("qstat: PBS is not configured to maintain job history", 1)
    found, status = {}, 0
    for job_id in ARGUMENTS[3:]:
        state = jobs().get(job_id.removesuffix(".server"), {"state": "ended"})["state"]
        if state == "ended":
            print(f"qstat: Unknown Job Id {job_id}", file=sys.stderr)
            status = 153
        else:
            found[job_id] = {"job_state": "R" if state == "running" else "H"}
    print(json.dumps({"pbs_server": "server", **({"Jobs": found} if found else {})}))
    sys.exit(status)


def qdel():
    for job_id in ARGUMENTS:
        if not kill(job_id.removesuffix(".server")):
            refuse(f"qdel: Unknown Job Id {job_id}", 153)


def pbsdsh():
    host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(ARGUMENTS[1])]
    command = on(host, ARGUMENTS[3:])
    os.execve(command[0], command, {"PATH": "/usr/bin:/bin"})  # tasks get no environment


def pbsnodes():
    node = {"resources_available": {"ncpus": CORES, "ngpus": 4}}
    print(json.dumps({"nodes": {f"node{n + 1:02d}": node for n in range(NODES)}}))


def bqueues():
    print("normal")


def bhosts():
    print(f"{CORES}\n" * NODES, end="")


def bhist():
    refuse("No matching job found")


with (STATE / "calls").open("a") as calls:
    calls.write(f"{COMMAND}\n")
globals()[COMMAND]()
