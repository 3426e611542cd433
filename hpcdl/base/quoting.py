"""Any text as one bash word on one line, so that no part of it can become a directive."""

import os
import re

_BARE = re.compile(r"[A-Za-z0-9_@%+=:,./-]+")


def quote(text: object) -> str:
    text = str(text)
    if _BARE.fullmatch(text):
        return text
    if all(_is_plain(character) for character in text) and not text.startswith("~"):
        return f"'{text}'"
    return "$'" + "".join(map(_escaped, text)) + "'"


def _is_plain(character: str) -> bool:
    return character.isalnum() or (" " <= character <= "~" and character not in "'\\$`")


def _escaped(character: str) -> str:
    if _is_plain(character) or character in "$`":
        return character
    named = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}
    return named.get(character) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
