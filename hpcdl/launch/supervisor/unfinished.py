"""Lines that ranks have begun and not ended: progress bars, prompts, rows of dots."""

import re
import time
from dataclasses import dataclass, field

from hpcdl.base.text import strip_ansi

FIRST_SNAPSHOT_SECONDS, LONGEST_SNAPSHOT_SECONDS = 5.0, 600.0
MAX_LINE_BYTES = 1 << 20
_SHOWN_BYTES = 500
_CURSOR_UP = b"\x1b[A"
_BAR = re.compile(rb"\d%\||it/s|s/it")

Key = tuple[int, str]  # a rank, and one of its streams


@dataclass
class _Pending:
    data: bytes = b""
    drawn: bytes = b""  # the bar's latest state
    logged: bytes = b""
    is_nested: bool = False
    pause: float = FIRST_SNAPSHOT_SECONDS
    logged_at: float = field(default_factory=time.monotonic)


class Unfinished:
    def __init__(self) -> None:
        self._pending: dict[Key, _Pending] = {}

    def add(self, key: Key, data: bytes) -> list[bytes]:
        """Returns the lines that are now whole."""
        pending = self._pending.get(key) or self._pending.setdefault(key, _Pending())
        text = pending.data + data
        *lines, rest = text.split(b"\n")
        if pending.is_nested or _CURSOR_UP in text:
            lines = [line for line in lines if not _is_redrawn(line, pending)]
        if lines:
            pending.drawn = b""
        if b"\r" in rest:  # a bar redraws one line: keep only its latest state
            pending.is_nested |= _CURSOR_UP in rest
            start = max(0, rest.rfind(b"\r", 0, -1))
            pending.drawn, rest = _shown(rest) or pending.drawn, rest[start:]
        if len(rest) > MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        pending.data = rest
        if not (rest or pending.drawn or pending.is_nested or pending.logged):
            del self._pending[key]  # so that the looks at bars pass over ranks with none
        return lines

    def take_rest(self, key: Key) -> list[bytes]:
        pending = self._pending.pop(key, None)
        return [pending.data] if pending and pending.data else []

    def streams(self) -> list[Key]:
        return list(self._pending)

    def shown(self) -> list[tuple[int, bytes]]:
        """Each by its rank."""
        found = ((key[0], one.drawn or _shown(one.data)) for key, one in self._pending.items())
        return sorted(pair for pair in found if pair[1])

    def take_snapshots(self) -> list[tuple[Key, bytes]]:
        """Of bars, for the log. They come at doubling intervals, so that it stays short."""
        now, due = time.monotonic(), []
        for key, one in self._pending.items():
            if not one.drawn:
                one.logged_at = now
            elif one.drawn != one.logged and now - one.logged_at >= one.pause:
                one.logged, one.logged_at = one.drawn, now
                one.pause = min(2 * one.pause, LONGEST_SNAPSHOT_SECONDS)
                due.append((key, one.drawn))
        return due


def _is_redrawn(line: bytes, pending: _Pending) -> bool:
    """Bars below each other are drawn with newlines, and a cursor that goes back up."""
    shown = _shown(line)
    pending.is_nested |= _CURSOR_UP in line
    is_bar = line.endswith(_CURSOR_UP) or (b"\r" in line and _BAR.search(shown))
    if pending.is_nested and (is_bar or not shown):
        pending.drawn = shown or pending.drawn
        return True
    pending.is_nested = False
    return False


def _shown(data: bytes) -> bytes:
    return strip_ansi(data.rstrip(b"\r").rpartition(b"\r")[2]).rstrip()[-_SHOWN_BYTES:]
