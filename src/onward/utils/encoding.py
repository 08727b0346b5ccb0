"""Telling which form of Unicode a file is in."""

import chardet

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def detect(head: bytes) -> str:
    """Returns the encoding of a file that begins so. No legacy encoding is guessed, as a mistake would be silent."""
    return (chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8").lower()
