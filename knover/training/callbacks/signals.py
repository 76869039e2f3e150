"""SIGTERM, SIGHUP and Ctrl-C finish the step and save, instead of ending the process at once."""

import os
import signal
import time
from contextlib import ExitStack, suppress

from knover.common.errors import Interrupted
from knover.common.signals import SECONDS_OF_ECHO
from knover.training.trainer import Callback


class StopOnSignal(Callback):
    _received_at = 0.0

    def on_start(self, resources: ExitStack) -> None:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            numbers.append(signal.SIGHUP)
        for number in numbers:
            previous_handler = signal.signal(number, self._handle)
            resources.callback(signal.signal, number, previous_handler)
            signal.siginterrupt(number, False)  # Paddle takes an interrupted read for a lost rank

    def _handle(self, number: int, _frame: object) -> None:
        if self.trainer.signal_received is None:
            self.trainer.signal_received, self._received_at = number, time.monotonic()
            with suppress(OSError):  # not through logging, which the signal may have interrupted
                os.write(2, b"\nFinishing the step and saving. Ctrl-C now leaves without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > SECONDS_OF_ECHO:
            raise Interrupted(number)
