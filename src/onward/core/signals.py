"""Turning a signal into a request to stop at the next safe point."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from onward.data.worker import STOP_SIGNALS
from onward.errors import Stopped
from onward.rundir.journal import say


class Signals:
    def __init__(self, *, aloud: bool, before_sudden_exit: Callable[[], None]) -> None:
        self.received = 0
        self.deferring = False
        """Outside the loops there is nothing unsaved to finish, so a signal acts at once."""
        self._aloud, self._before_sudden_exit = aloud, before_sudden_exit
        self._interrupts = 0
        self._owner = os.getpid()
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is meant
                self._previous[number] = signal.signal(number, self._handle)

    def remove(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._owner:  # a forked child, which its parent ends with SIGTERM
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            return
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            self._before_sudden_exit()
            os._exit(128 + number)
        if self.received:
            return
        self.received = number
        if not self.deferring:
            self.deferring = True
            raise Stopped(number)
        if self._aloud:
            again = " Press Ctrl-C again to exit at once." if number == signal.SIGINT else ""
            say(f"Got {signal.Signals(number).name}: finishing this step, then saving.{again}")
