"""A command's flags as a Request."""

from typing import Any

from hpcdl.base.errors import InputError
from hpcdl.runs.request import Request, parse_assignments

_REPEATED = {"module": "modules", "directive": "directives"}


def request_from(flags: dict[str, Any]) -> Request:
    """Flags that are no field of a request, and those left unset, are passed over."""
    values = {
        _REPEATED.get(name, name): value for name, value in flags.items() if value is not None
    }
    values["env"] = parse_assignments(values.get("env", []))
    if "hostfile" in values:
        values["hostfile"] = str(values["hostfile"].absolute())
    if values.get("stage_data"):
        values["overrides"] = [*values.get("overrides", []), "stage_data=true"]
    if "nodes" in values and "ranks" in values:
        per_node, left_over = divmod(values["ranks"], max(1, values["nodes"]))
        if left_over or values.setdefault("ranks_per_node", per_node) != per_node:
            raise InputError("--ranks must be --nodes times --ranks-per-node. Give only those two.")
    return Request(**{name: values[name] for name in Request.__struct_fields__ if name in values})
