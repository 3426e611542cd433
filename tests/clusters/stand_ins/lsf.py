"""A stand-in for IBM LSF 10.1, from its manuals; or, if it has lsrun, for volclava."""

import json
import os
import re
import signal
import sys

from batch import (
    ARGUMENTS,
    CORES,
    HOSTS,
    STATE,
    details,
    jobs,
    kill,
    live_numbers,
    main,
    new_job,
    on,
    options_of,
    refuse,
    start,
)

IS_LAVA = (STATE / "bin" / "lsrun").exists()


def check(options, slots):
    queue, requirements = options.get("-q", ["normal"])[0], options.get("-R", [])
    limit, waits = options.get("-W", ["1"])[0], re.findall(r"\w\((\d+)", str(options.get("-w")))
    for option in ("-gpu", "-Q") if IS_LAVA else ():
        if option in options:
            refuse(f"bsub: illegal option -- {option[1:]}")
    if IS_LAVA and len(requirements) > 1:
        refuse("Invalid syntax; the -R option was used more than once.\n. Job not submitted.")
    has_units = re.search(r"mem=\d+[A-Z]", str(requirements))
    unknown = next((number for number in waits if not jobs(number)), None)
    for is_wrong, message in (
        (queue not in ("normal", "short"), f"{queue}: No such queue"),
        (not re.fullmatch(r"(\d+:)?\d+", limit), f"{limit}: Bad RUNLIMIT specification"),
        (slots > len(HOSTS) * CORES, "Too many processors requested"),
        (queue == "short" and "-x" in options, "short: Queue does not accept EXCLUSIVE jobs"),
        (queue == "short" and limit[:2] == "1:", "RUNLIMIT: Cannot exceed queue's hard limit(s)"),
        (unknown, f"{unknown}: No matching job found"),
        ("-sp" in options, "Job priority control undefined"),
        (IS_LAVA and "-ti" in options, "i: Bad time specification"),
        (IS_LAVA and has_units, "Bad resource requirement syntax"),
    ):
        if is_wrong:
            refuse(f"{message}. Job not submitted.")


def bsub():
    if ARGUMENTS == ["-h"]:
        refuse("Usage: bsub [-J job_name] [-Jd job_desc]")
    switches = ["-H", "-x", "-r", "-N", "-ti"]
    command = options_of("", "", ARGUMENTS, switches)[1]
    script = " ".join(command) or sys.stdin.read()  # the directives of a named script are not read
    options, _ = options_of(script, "#BSUB", ARGUMENTS, switches)
    slots = int(options.get("-n", [1])[0])
    check(options, slots)
    tile = int((re.findall(r"ptile=(\d+)", str(options.get("-R"))) or [slots])[0])
    labels = {"-Jd": "Job Description", "-o": "Output File", "-H": "Held"}
    about = "".join(f", {labels[key]} <{options[key][0]}>" for key in labels if key in options)
    number, hosts = new_job(script, about), HOSTS[: slots // tile]
    variables = {"LSB_JOBID": number, "LSB_MCPU_HOSTS": "".join(f"{h} {tile} " for h in hosts)}
    if not IS_LAVA:
        (STATE / f"{number}.hosts").write_text("".join(f"{host}\n" * tile for host in hosts))
        variables["LSB_DJOB_HOSTFILE"] = str(STATE / f"{number}.hosts")
        print("Notice: 2 of your 500 hours are used.")
    if len(every_slot := " ".join(host for host in hosts for _ in range(tile))) <= 4096:
        variables["LSB_HOSTS"] = every_slot
    print(f"Job <{number}> is submitted to default queue <normal>.", flush=True)

    def verdict():
        others = [jobs()[key] for key in re.findall(r"\w\((.+?)\)", str(options.get("-w")))]
        if "-H" in options or any(job["state"] != "ended" for job in others):
            return None
        return "ended(" in str(options.get("-w")) or all(job["status"] == 0 for job in others)

    array = re.search(r"\[1-(\d+)\]", str(options.get("-J")))
    for index in range(1, int(array[1]) + 1) if array else [0]:
        own = variables | {"LSB_JOBINDEX": str(index)}
        start(number, index, own, verdict, requeue_on=int(options.get("-Q", [-1])[0]))


def listed(numbers):
    for number in numbers:
        if not (own := jobs(number.partition("[")[0])):
            yield {"JOBID": number, "ERROR": f"Job <{number}> is not found"}
        for key, job in own.items():
            ended = "DONE" if job.get("status") == 0 else "EXIT"
            waiting = "PSUSP" if "Held" in details(key.partition("[")[0]) else "PEND"
            yield {
                "JOBID": number,
                "JOBINDEX": key.partition("[")[2].rstrip("]") or "0",
                "STAT": {"waiting": waiting, "running": "RUN", "ended": ended}[job["state"]],
                "EXIT_REASON": "TERM_OWNER: job killed by owner" * job.get("killed", False),
            }


def bjobs():
    if ARGUMENTS == ["-V"]:
        refuse("volclava project 2.2" if IS_LAVA else "IBM Spectrum LSF 10.1.0.0", 0)
    options, numbers = options_of("", "", ARGUMENTS, ["-json", "-w", "-l", "-p"])
    if ARGUMENTS == ["-l"]:
        for number in live_numbers() or refuse("No unfinished job found"):
            print(f"\n{' ' * 21}".join(re.findall(".{1,58}", f"Job <{number}>{details(number)}")))
        return
    found = list(listed(numbers))
    if "-o" in options:
        fields = options["-o"][0].upper().split()
        if IS_LAVA and "JOBINDEX" in fields:
            refuse("<JOBINDEX> in the format string is not a valid field name.", 99)
        records = [r if "ERROR" in r else {f: r.get(f, "") for f in fields} for r in found]
        print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}))
        return
    print("JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME")
    for job in (job for job in found if "STAT" in job):
        name = f"job[{job['JOBINDEX']}]".removesuffix("[0]")
        print(f"{job['JOBID']}  alice  {job['STAT']}  normal  head  node01  {name}  Dec 25 17:02")
    if errors := [job["ERROR"] for job in found if "ERROR" in job]:
        refuse("\n".join(errors))


def bkill():
    errors = []
    for key in options_of("", "", ARGUMENTS, ["-r"])[1]:
        if kill(key, signal.SIGINT):
            print(f"Job <{key}> is being terminated")
        else:
            is_known = jobs(key.partition("[")[0])
            why = "Job has already finished" if is_known else "No matching job found"
            errors.append(f"Job <{key}>: {why}")
    if errors:
        refuse("\n".join(errors))


def brequeue():
    kill(ARGUMENTS[0], signal.SIGINT, "requeued")


def badmin():
    (STATE / "closed").touch() if ARGUMENTS[0] == "qinact" else (STATE / "closed").unlink()


def blaunch():
    host, *words = ARGUMENTS
    if host not in os.environ.get("LSB_MCPU_HOSTS", "").split():
        refuse(f"blaunch: {host} is not a host of this job")
    command = on(host, ["sh", "-c", " ".join(words)])  # as rsh does, which it replaces
    os.execvp(command[0], command)


def lsrun():
    _, host, *words = ARGUMENTS
    if words[0] != "--" and "-c" in words:
        refuse("lsrun: invalid option -- 'c'")
    command = on(host, words[words[0] == "--" :])
    os.execvp(command[0], command)


def bqueues():
    print("\nQUEUE: short\n  -- No description provided.\n\nHOSTS:  all\n")
    print("QUEUE: normal\n  -- No description provided.  This is the default queue.\n\nHOSTS:  all")


def bhosts():
    print("HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV\nhead closed_Full - 0 0 0 0 0 0")
    print("".join(f"{host} ok - {CORES} 0 0 0 0 0\n" for host in HOSTS), end="")


def lshosts():
    if "-gpu" in ARGUMENTS:
        print("HOST_NAME gpu_id gpu_model gpu_driver gpu_factor numa_id")
        for host in HOSTS:
            print("".join(f"{host * (not n):12}{n} TeslaV100 396.37 7.0 0\n" for n in range(4)))
        return
    print("HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES")
    print("".join(f"{host} linux IntelI5 100.0 2 65536M - Yes (cs)\n" for host in HOSTS), end="")


def bhist():
    refuse("No matching job found")


main(globals())
