"""Converts termination signals to KeyboardInterrupt, so that `finally` blocks run however a command is stopped."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Every signal that terminates by default, except SIGKILL and the hardware faults (SIGSEGV, SIGBUS, SIGFPE, SIGILL),
# whose Python handler would return to the faulting instruction forever.
_NAMES = "HUP INT QUIT TRAP ABRT USR1 USR2 ALRM TERM STKFLT XCPU VTALRM PROF IO PWR SYS".split()  # noqa: SIM905
TERMINATION_SIGNALS = [number for number in signal.Signals if number.name.removeprefix("SIG") in _NAMES] + [
    number for number in signal.valid_signals() if number >= getattr(signal, "SIGRTMIN", signal.NSIG)
]


class _State(threading.local):
    is_deferring = False
    is_pending = False
    was_signaled = False


_state = _State()


def _handle_signal(number: int, frame: object) -> None:
    _state.was_signaled = True
    if _state.is_deferring:
        _state.is_pending = True
    elif not isinstance(sys.exception(), KeyboardInterrupt):  # a second signal must not abort the first one's cleanup
        raise KeyboardInterrupt


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on any termination signal that the caller neither handles nor ignores."""
    numbers = TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {
        number: signal.signal(number, _handle_signal)
        for number in numbers
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield
    except Exception:
        if _state.was_signaled:  # native libraries wrap the KeyboardInterrupt in other exception types
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if previous_handlers:
            _state.was_signaled = False


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Postpone the KeyboardInterrupt of `interrupt_on_signals` until the block ends."""
    was_deferring, _state.is_deferring = _state.is_deferring, True
    try:
        yield
    finally:
        _state.is_deferring = was_deferring
        if _state.is_pending and not was_deferring:
            _state.is_pending = False
            raise KeyboardInterrupt
