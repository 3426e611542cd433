"""Takes from the laptop's hpcdl what a Mac with only hpcdl-core would lack."""

import os
import select
import signal
import sys

LINUX_ONLY = {
    os: """sched_getaffinity sched_setaffinity pipe2 memfd_create pidfd_open eventfd splice unshare
        copy_file_range posix_fallocate posix_fadvise fdatasync getxattr setxattr listxattr
        O_PATH O_TMPFILE O_DIRECT O_NOATIME""",
    select: "epoll",
    signal: "SIGRTMIN SIGPWR sigtimedwait sigwaitinfo pidfd_send_signal",
}


def refuse_linux_files(event, arguments):
    is_looking = event in ("open", "os.listdir", "os.scandir")
    if is_looking and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")):
        raise AssertionError(f"a Mac has no {arguments[0]}")


if any(word.endswith("hpcdl") for word in sys.orig_argv[1:3]):
    for module, names in LINUX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.modules.update(dict.fromkeys(["torch", "numpy", "flask", "rich", "pandas", "psutil"]))
    sys.addaudithook(refuse_linux_files)
