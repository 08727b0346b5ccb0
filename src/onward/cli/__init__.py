"""The `onward` command."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path


def _dispatch(words: list[str]) -> None:
    # Loading the parser would double the time that `why` takes.
    rest = [word for word in words[1:] if word != "--json"]
    if words[:1] == ["why"] and len(rest) == 1 and (rest[0] == "-" or not rest[0].startswith("-")):
        from onward.explain.why import answer

        print(answer(Path(rest[0]), as_json="--json" in words))
        return
    from onward.cli.app import app

    app(prog_name="onward")


def main() -> None:
    from onward.errors import Explained
    from onward.utils.log import say

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a word's letters
    try:
        try:
            _dispatch(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except Explained as error:
        say(str(error))
        raise SystemExit(error.exit_code) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except OSError as error:
        if error.filename is None:
            raise
        say(f"{error.filename}: {error.strerror}.")
        raise SystemExit(1) from None
