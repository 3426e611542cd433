"""The command line: parse, call, print. One module a command, heavy imports lazy."""

# Each is hpcdl/cli/<name>.py, with a command or a group called `command`.
COMMANDS = (
    *("submit", "run", "status", "logs", "wait", "cancel", "resume", "why", "dashboard", "report"),
    *("best", "usage", "stacks", "shell"),
    *("train", "test", "time", "features", "classify", "inspect", "convert", "data"),
    *("fetch", "clean", "disconnect"),
    *("init", "site", "topo", "doctor", "setup", "spark", "scale"),
)
