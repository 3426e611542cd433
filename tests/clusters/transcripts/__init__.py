"""What real schedulers printed: OpenPBS (master of April 2026), volclava 2.2 and OpenLava 4.0.

"$ " starts a command, "[stderr] " marks standard error and "[rc=N]" is the exit status.
"""

import re
from pathlib import Path
from subprocess import CompletedProcess


def transcript(name):
    text = Path(__file__).with_name(f"{name}.txt").read_text()
    replies = []
    for command, said, status in re.findall(r"(?ms)^\$ ([^\n]*)\n(.*?)^\[rc=(\d+)\]", text):
        pattern = r"\[stderr\] (.*\n)"
        stdout, stderr = re.sub(pattern, "", said), "".join(re.findall(pattern, said))
        replies.append(CompletedProcess(command, int(status), stdout, stderr))
    return replies


def reply(name, command):
    """The first to a command that begins so."""
    return next(one for one in transcript(name) if one.args.startswith(command))
