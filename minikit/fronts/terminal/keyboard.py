"""Owns the terminal's input and modes for as long as the program runs.

readline does not read the terminal itself, but a pty that stands in for it as stdin. So a paste is
one piece whichever readline this is, and we choose which keys a prompt gets to see.
"""

import asyncio
import codecs
import os
import signal
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from minikit.fronts.terminal.screen import Screen

IFLAG, LFLAG, CONTROLS = 0, 3, 6  # places in the list of a terminal's modes
MARK_PASTES, UNMARK_PASTES = "\x1b[?2004h", "\x1b[?2004l"


class Keyboard:
    """Make it on the main thread, before readline is imported: that passes SIGWINCH on to us."""

    def __init__(self, screen: Screen) -> None:
        self.terminal = os.dup(0)
        self._screen = screen
        self._usual = termios.tcgetattr(self.terminal)
        self._is_wanted = False  # whether our modes should be on, when we are in the foreground
        self._is_taken = False
        self._decoder = codecs.getincrementaldecoder(sys.stdin.encoding)("replace")
        self._on_text: Callable[[str | None], None] = lambda text: None
        self._on_return: Callable[[], object] = lambda: None

        self._to_readline, stand_in = os.openpty()
        termios.tcsetattr(stand_in, termios.TCSANOW, self._with_echo())
        os.dup2(stand_in, 0)
        os.close(stand_in)
        self._on_resize()
        signal.signal(signal.SIGWINCH, self._on_resize)
        signal.signal(signal.SIGCONT, self._on_continue)
        for number in (signal.SIGTSTP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_stop)

    def start(self, on_text: Callable[[str | None], None], on_return: Callable[[], None]) -> None:
        """`on_text` gets None once the terminal is gone. `on_return` is called after `fg`."""
        loop = asyncio.get_running_loop()
        self._on_text, self._on_return = on_text, lambda: loop.call_soon_threadsafe(on_return)
        self._listen()

    def close(self) -> None:
        self._is_wanted = False
        self._give_back()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Another program, such as an editor, has the terminal."""
        asyncio.get_running_loop().remove_reader(self.terminal)
        with self._screen.held():
            self.close()
            try:
                yield
            finally:
                self._listen()

    @property
    def is_readline_listening(self) -> bool:
        return not termios.tcgetattr(0)[LFLAG] & termios.ECHO

    def send(self, keys: str) -> None:
        data = keys.encode(sys.stdin.encoding, "replace")
        while data:
            data = data[os.write(self._to_readline, data) :]

    def drop_sent(self) -> None:
        termios.tcflush(0, termios.TCIFLUSH)

    def _listen(self) -> None:
        self._is_wanted = True
        self._take()
        asyncio.get_running_loop().add_reader(self.terminal, self._read)

    def _read(self) -> None:
        self._take()  # a shell gives no signal as it brings a running job to the foreground
        try:
            data = os.read(self.terminal, 65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self.terminal)
            self._on_text(None)
        elif text := self._decoder.decode(data):
            self._on_text(text)

    # --- Modes ---

    def _with_echo(self) -> list[int | list[bytes | int]]:
        modes = list(self._usual)
        modes[LFLAG] |= termios.ECHO  # without it, readline would show nothing
        return modes

    def _take(self) -> None:
        """Keys come one by one, unseen. Ctrl-C is still a signal, but discards no output."""
        if self._is_taken or not self._is_wanted or not self._is_in_foreground():
            return
        with suppress(termios.error):
            modes = termios.tcgetattr(self.terminal)
            modes[IFLAG] &= ~termios.ICRNL
            modes[LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
            modes[LFLAG] |= termios.ISIG | termios.NOFLSH
            modes[CONTROLS][termios.VMIN], modes[CONTROLS][termios.VTIME] = 1, 0
            self._is_taken = True
            termios.tcsetattr(self.terminal, termios.TCSANOW, modes)
            self._screen.write("" if self._screen.is_dumb else MARK_PASTES)

    def _give_back(self) -> None:
        if self._is_taken:
            self._is_taken = False
            self._screen.write("" if self._screen.is_dumb else UNMARK_PASTES)
            with suppress(termios.error):
                termios.tcsetattr(self.terminal, termios.TCSANOW, self._usual)

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.terminal) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so it has no jobs
            return True

    # --- Signals ---

    def _on_stop(self, number: int, frame: object) -> None:
        with self._screen.held():
            self._give_back()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, self._on_stop)
        self._take()  # with no shell to return to, nothing has stopped and no SIGCONT comes

    def _on_continue(self, number: int, frame: object) -> None:
        if self._is_wanted and self._is_in_foreground():
            self._is_taken = False  # after a SIGSTOP, the shell has put its own modes back
            self._take()
            self._on_resize()
            self._on_return()

    def _on_resize(self, number: int = 0, frame: object = None) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(0, termios.tcgetwinsize(self.terminal))
