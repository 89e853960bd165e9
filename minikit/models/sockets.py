"""HTTP/1.1 straight to a server, on kept connections.

It is h11 over asyncio and no more, because a full client takes a tenth of a second to import and
a third of every step. Anything beyond the plain case, such as a proxy, goes to httpx2.
"""

import asyncio
import os
import ssl
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

CONNECT_TIMEOUT = 15.0
KEEP_ALIVE = 90.0  # longer than most tools run, so that a step seldom pays for a handshake
READ_BYTES = 256 * 1024


class NotConnectedError(OSError):
    pass


class SilentError(OSError):
    pass


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by their names in lower case
    chunks: AsyncIterator[bytes]


class Pool:
    def __init__(self) -> None:
        self._idle: dict[tuple[str, str], list[_Connection]] = {}
        self._tls: ssl.SSLContext | None = None

    def close(self) -> None:
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.close()

    @asynccontextmanager
    async def post(
        self, url: str, headers: dict[str, str], body: bytes, timeout: float
    ) -> AsyncIterator[Response]:
        """`timeout` bounds each silence. Every failure is an OSError."""
        parts = urlsplit(url)
        idle = self._idle.setdefault((parts.scheme, parts.netloc), [])
        while idle and not idle[-1].is_fresh:
            idle.pop().close()
        connection = idle.pop() if idle else await self._connect(url, timeout)
        fields = {"host": parts.netloc, "content-length": str(len(body)), **headers}
        fields["accept-encoding"] = "identity"
        try:
            yield await connection.ask(parts.path, fields, body, timeout)
        except h11.ProtocolError as error:
            raise ConnectionError(str(error)) from None
        finally:
            if connection.recycle():
                idle.append(connection)

    async def _connect(self, url: str, timeout: float) -> "_Connection":
        parts = urlsplit(url)
        is_secure = parts.scheme == "https"
        try:
            if is_secure and self._tls is None:
                self._tls = await asyncio.to_thread(_tls_context)
            async with asyncio.timeout(min(timeout, CONNECT_TIMEOUT)):
                streams = await asyncio.open_connection(
                    parts.hostname,
                    parts.port or (443 if is_secure else 80),
                    ssl=self._tls if is_secure else None,
                    happy_eyeballs_delay=0.25,
                )
        except (OSError, UnicodeError) as error:
            raise NotConnectedError(str(error)) from None
        return _Connection(*streams)


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.CLIENT)
        self._idle_since = 0.0

    @property
    def is_fresh(self) -> bool:
        is_open = not (self._reader.at_eof() or self._writer.is_closing())
        return is_open and time.monotonic() - self._idle_since < KEEP_ALIVE

    async def ask(
        self, path: str, headers: dict[str, str], body: bytes, timeout: float
    ) -> Response:
        request = h11.Request(method="POST", target=path, headers=list(headers.items()))
        events = (request, h11.Data(data=body), h11.EndOfMessage())
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        while not isinstance(head := await self._next_event(timeout), h11.Response):
            pass  # such as 100 Continue
        fields = {name.decode("latin-1"): value.decode("latin-1") for name, value in head.headers}
        return Response(head.status_code, fields, self._chunks(timeout))

    async def _chunks(self, timeout: float) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next_event(timeout), h11.Data):
            yield bytes(event.data)

    async def _next_event(self, timeout: float) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            unsent = self._writer.transport.get_write_buffer_size()
            try:
                async with asyncio.timeout(timeout):
                    data = await self._reader.read(READ_BYTES)
                if not data and self._http.their_state is h11.SEND_RESPONSE:
                    raise ConnectionError("closed with no answer")
                self._http.receive_data(data)
            except TimeoutError:
                if (
                    self._writer.transport.get_write_buffer_size() == unsent
                ):  # not just slow to send
                    raise SilentError from None
        return event

    def recycle(self) -> bool:
        """Ready it for another request if both sides finished this one, and otherwise close it."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
            self._idle_since = time.monotonic()
            return True
        self.close()
        return False

    def close(self) -> None:
        self._writer.transport.abort()


def _tls_context() -> ssl.SSLContext:
    paths = ssl.get_default_verify_paths()  # SSL_CERT_FILE and SSL_CERT_DIR count here
    is_chosen = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    if is_chosen or (sys.platform == "linux" and paths.cafile):
        return ssl.create_default_context()
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
