"""The `onward` command under a limit on file size, which makes writes fail as a full disk does, without root."""

from __future__ import annotations

import resource
import runpy
import signal
import sys

LIFT = signal.SIGUSR2

if __name__ == "__main__":
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(LIFT, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, usual))
    if largest := int(sys.argv.pop(1)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, usual[1]))
    runpy.run_module("onward", run_name="__main__")
