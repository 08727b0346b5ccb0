"""The `onward` command."""

from __future__ import annotations

import os
import sys


def main() -> None:
    from onward.cli.app import app
    from onward.errors import Explained
    from onward.record.journal import say

    try:
        try:
            app(prog_name="onward")
        finally:
            sys.stdout.flush()
    except Explained as error:
        say(str(error))
        raise SystemExit(error.exit_code) from None
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except OSError as error:
        if error.filename is None:
            raise
        say(f"{error.filename}: {error.strerror}.")
        raise SystemExit(1) from None
