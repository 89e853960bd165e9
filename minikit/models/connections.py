"""What stays open for the direct route: HTTP clients with their event streams, and engines."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from minikit.models.encoding import encode_body
from minikit.models.failures import Failure, from_event, from_response
from minikit.models.history import History
from minikit.models.model import Model
from typedefs import Json

if TYPE_CHECKING:
    import httpx2

    from minikit.models.local.engine import Engine

CONNECT_TIMEOUT = 15.0
KEEP_ALIVE = 90.0  # longer than most tools run, so that a step seldom pays for a handshake
DRAIN_TIMEOUT = 1.0
MAX_HISTORIES = 16
MAX_ERROR_BYTES = 64_000


class Connections:
    """The HTTP clients and the engines of one agent, each made when it is first needed."""

    def __init__(self) -> None:
        self._clients: dict[tuple[bool, bool], httpx2.AsyncClient] = {}
        self._engines: dict[tuple[Path, int], Engine] = {}
        self._histories: dict[tuple[str, Model], History] = {}  # the latest used comes last
        self._lock = asyncio.Lock()

    async def aclose(self) -> None:
        while self._engines:
            await self._engines.popitem()[1].aclose()
        while self._clients:
            await self._clients.popitem()[1].aclose()

    def history(self, model: Model, cache_key: str) -> History:
        if not cache_key:
            return History(model)
        key = (cache_key, model)
        self._histories[key] = self._histories.pop(key, History(model))
        if len(self._histories) > MAX_HISTORIES:
            del self._histories[next(iter(self._histories))]
        return self._histories[key]

    def engine(self, weights: Path, window: int) -> "Engine":
        from minikit.models.local.engine import Engine

        return self._engines.setdefault((weights, window), Engine(weights, window))

    async def ask(self, url: str, headers: dict[str, str], body: Json | None, limit: float) -> Any:
        """The JSON at `url`, by POST if there is a body. None unless it comes within the limit."""
        import httpx2

        try:
            client = await self.client(url)
            async with asyncio.timeout(limit):
                method = "POST" if body else "GET"
                response = await client.request(method, url, headers=headers, json=body)
            return response.json() if response.status_code == 200 else None
        except (Failure, httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            return None

    async def stream(
        self,
        url: str,
        headers: dict[str, str],
        body: Json,
        timeout: float,
        read: Callable[[Json], bool],
    ) -> None:
        """Posts `body` and gives each event to `read`, which says whether that was the last."""
        client = await self.client(url)
        import httpx2

        host = urlsplit(url).netloc.rpartition("@")[2]
        try:
            async with client.stream(
                "POST",
                url,
                headers={"content-type": "application/json", **headers},
                content=encode_body(body),
                timeout=httpx2.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT)),
            ) as response:
                if response.status_code != 200:
                    raise await _failure(response)
                await _read_events(response, read)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            message = f"Cannot connect to {host} ({str(error) or 'timed out'})"
            if "CERTIFICATE_VERIFY_FAILED" in message:
                cure = "To trust a private authority, set SSL_CERT_FILE"
                raise Failure(f"{message}. {cure}", permanent=True) from None
            raise Failure(f"{message}. Check the address and the network") from None
        except httpx2.TimeoutException:
            raise Failure(f"{host} sent nothing for {timeout:g} seconds") from None
        except httpx2.InvalidURL as error:
            raise Failure(f"The base URL is not valid: {error}", permanent=True) from None
        except (httpx2.HTTPError, OSError) as error:
            reason = str(error) or type(error).__name__
            raise Failure(f"The connection to {host} broke ({reason})") from None

    async def client(self, url: str) -> "httpx2.AsyncClient":
        kind = (urlsplit(url).scheme == "https", is_loopback(url))
        async with self._lock:
            if kind not in self._clients:
                self._clients[kind] = await asyncio.to_thread(_new_client, *kind)
        return self._clients[kind]


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _new_client(secure: bool, loopback: bool) -> "httpx2.AsyncClient":
    import ssl

    import httpx2

    try:
        # Loading certificates is slow. A plain client gets a context that trusts nobody, since
        # without one httpx2 would load them for itself and again for each proxy.
        context = httpx2.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return httpx2.AsyncClient(
            verify=context,
            trust_env=not loopback,  # a proxy cannot reach this machine's own servers
            headers={"user-agent": "mini-agent"},
            limits=httpx2.Limits(keepalive_expiry=KEEP_ALIVE),
        )
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        message = f"Check the proxy variables and SSL_CERT_FILE: {error}"
        raise Failure(message, permanent=True) from None


async def _failure(response: "httpx2.Response") -> Failure:
    body = b""
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_ERROR_BYTES:
            break
    if response.is_redirect:  # not followed, since the key would go along
        body = b"The server redirects to another address. Give that one as the base URL"
    return from_response(response.status_code, body.decode(errors="replace"), response.headers)


async def _read_events(response: "httpx2.Response", read: Callable[[Json], bool]) -> None:
    parser = _EventParser()
    try:
        async with asyncio.timeout(None) as drain:
            async for chunk in response.aiter_bytes():
                for data in parser.feed(chunk):
                    if data == b"[DONE]" or _deliver(data, read):
                        # Reading on to the end frees the connection for the next request.
                        drain.reschedule(asyncio.get_running_loop().time() + DRAIN_TIMEOUT)
    except TimeoutError:
        return
    for data in parser.feed(b"\n\n"):  # a last event may lack its blank line
        if data != b"[DONE]":
            _deliver(data, read)
    if not parser.events and parser.other.strip():
        raise _not_a_stream(parser.other.decode(errors="replace"))


def _deliver(data: bytes, read: Callable[[Json], bool]) -> bool:
    try:
        return read(json.loads(data.decode(errors="replace")))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Failure(f"The server sent an event that cannot be read ({error!r})") from error


def _not_a_stream(text: str) -> Failure:
    try:
        return from_event(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        message = f"The server's answer is not a stream. Check the base URL. It began: {text}"
        return Failure(message, permanent=True)


class _EventParser:
    """Works on bytes: splitting text into lines would also split at U+2028 inside a string."""

    def __init__(self) -> None:
        self.events = 0
        self.other = b""  # the start of whatever is no part of an event
        self._unfinished: list[bytes] = []  # pieces of the current line
        self._data: list[bytes] = []  # lines of the current event

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes."""
        self._unfinished.append(chunk)
        if b"\n" not in chunk:
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        events = []
        for line in map(bytes.strip, lines):
            if line.startswith(b"data:"):
                self._data.append(line[5:].lstrip())
            elif not line:
                events += [b"\n".join(self._data)] if any(self._data) else []
                self._data = []
            elif not line.startswith((b":", b"event:", b"id:", b"retry:")):
                self.other = (self.other + line)[:MAX_ERROR_BYTES]
        self.events += len(events)
        return events
