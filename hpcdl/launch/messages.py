"""What the supervisor and its agents say to each other."""

from typing import Literal

from msgspec import Struct

BEFORE = -1  # stands for the --before script where a rank is expected

Stream = Literal["stdout", "stderr", "beat"]


class Ticket(Struct, kw_only=True):
    """How an agent finds the supervisor. It is passed in a file that only the user can read."""

    addresses: list[str]
    port: int
    token: str
    dead_node_seconds: float
    # The witness runs `recovery` if it loses the supervisor: the first node may have gone down.
    witness: int | None = None
    recovery: list[str] = []


class Message(Struct, kw_only=True, tag=True):
    pass


# From the supervisor.


class SetEnvironment(Message):
    variables: dict[str, str]
    unset: list[str]


class GpuOrder(Struct, kw_only=True):
    count: int  # 0: none. Negative: all that there are
    indices: list[int] | None = None  # among those granted
    request: str = ""  # the site's directive for them
    find_granted: list[str] = []
    reverse_order: bool = False
    in_job: bool = False
    hide_others: bool = False


class PrepareNode(Message, kw_only=True):
    ranks: int
    cores: int | None
    machine_share: tuple[int, int]  # which of how many hosts that are containers on one machine
    gpus: GpuOrder
    interface: str | None
    scratch: str | None
    archive: str | None


class StartRank(Message, kw_only=True):
    rank: int
    command: list[str]
    environment: dict[str, str]
    cwd: str
    cpus: list[int]


class SignalRanks(Message):
    number: int


class DumpStacks(Message):
    pass


class Dismiss(Message):
    pass


Order = SetEnvironment | PrepareNode | StartRank | SignalRanks | DumpStacks | Dismiss

# From an agent.


class Hello(Message, kw_only=True):
    token: str
    index: int
    hardware: str
    host: str


class NodePrepared(Message, kw_only=True):
    address: str
    port: int
    environment: dict[str, str]
    cpus: list[list[int]] = []  # a list for each rank
    threads: list[int] = []
    gpus: list[str] = []
    container_flags: list[str] = []
    warnings: list[str] = []


class OrderFailed(Message):
    detail: str


class RankOutput(Message):
    rank: int
    stream: Stream
    data: bytes


class RankExited(Message):
    rank: int
    code: int
    out_of_memory: bool


class DumpingStack(Message):
    rank: int
    was_stopped: bool


class Signalled(Message):
    number: int


Report = Hello | NodePrepared | OrderFailed | RankOutput | RankExited | DumpingStack | Signalled
