"""Writing a result so that a failure loses nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onward.errors import UsageError


@contextmanager
def replacing(*paths: Path, advice: str = "Nothing was changed.") -> Iterator[list[Path]]:
    """Yields draft paths, which replace the old files only once all are whole."""
    drafts = [path.with_name(f".{path.name}.{os.getpid()}.partial") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield drafts
        for draft, path in zip(drafts, paths, strict=True):
            draft.replace(path)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise UsageError(f"{' and '.join(map(str, paths))} cannot be written: {reason}. {advice}") from None
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()
