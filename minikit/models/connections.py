"""What an agent keeps from one request to the next: connections, engines and histories."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from minikit.models.encoding import encode_body
from minikit.models.events import MAX_ERROR_BYTES, read_events
from minikit.models.failures import Failure, from_response
from minikit.models.history import History
from minikit.models.model import Model
from minikit.models.sockets import (
    CONNECT_TIMEOUT,
    KEEP_ALIVE,
    NotConnectedError,
    Pool,
    Response,
    SilentError,
)
from typedefs import Json

if TYPE_CHECKING:
    import httpx2

    from minikit.models.local.engine import Engine

MAX_HISTORIES = 16


class Connections:
    """The HTTP clients and the engines of one agent, each made when it is first needed."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._clients: dict[tuple[bool, bool], httpx2.AsyncClient] = {}
        self._engines: dict[tuple[Path, int], Engine] = {}
        self._histories: dict[tuple[str, Model], History] = {}  # the latest used comes last
        self._lock = asyncio.Lock()

    async def aclose(self) -> None:
        self._pool.close()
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
        host = urlsplit(url).netloc.rpartition("@")[2]
        post = self._pool.post if _is_plain(url) else self._post_with_httpx
        headers = {"content-type": "application/json", "user-agent": "mini-agent", **headers}
        try:
            async with post(url, headers, encode_body(body), timeout) as response:
                if response.status != 200:
                    raise await _failure(response)
                await read_events(response.chunks, read)
        except NotConnectedError as error:
            message = f"Cannot connect to {host} ({str(error) or 'timed out'})"
            if "CERTIFICATE_VERIFY_FAILED" in message:
                cure = "To trust a private authority, set SSL_CERT_FILE"
                raise Failure(f"{message}. {cure}", permanent=True) from None
            raise Failure(f"{message}. Check the address and the network") from None
        except SilentError:
            raise Failure(f"{host} sent nothing for {timeout:g} seconds") from None
        except OSError as error:
            reason = str(error) or type(error).__name__
            raise Failure(f"The connection to {host} broke ({reason})") from None

    @asynccontextmanager
    async def _post_with_httpx(
        self, url: str, headers: dict[str, str], body: bytes, timeout: float
    ) -> AsyncIterator[Response]:
        client = await self.client(url)
        import httpx2

        limit = httpx2.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT))
        try:
            async with client.stream(
                "POST", url, headers=headers, content=body, timeout=limit
            ) as got:
                yield Response(got.status_code, got.headers, got.aiter_bytes())
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NotConnectedError(str(error)) from None
        except httpx2.TimeoutException:
            raise SilentError from None
        except httpx2.InvalidURL as error:
            raise Failure(f"The base URL is not valid: {error}", permanent=True) from None
        except httpx2.HTTPError as error:
            raise ConnectionError(str(error) or type(error).__name__) from None

    async def client(self, url: str) -> "httpx2.AsyncClient":
        kind = (urlsplit(url).scheme == "https", is_loopback(url))
        async with self._lock:
            if kind not in self._clients:
                self._clients[kind] = await asyncio.to_thread(_new_client, *kind)
        return self._clients[kind]


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


def _is_plain(url: str) -> bool:
    """Whether it has no password and nothing to escape, and no proxy may stand in the way."""
    if "@" in url or not url.isascii():
        return False
    if is_loopback(url):
        return True
    from urllib.request import getproxies

    return not getproxies().keys() & {urlsplit(url).scheme, "all"}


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


async def _failure(response: Response) -> Failure:
    body = b""
    with suppress(Exception):  # the status stands, even if its explanation is cut off
        async for chunk in response.chunks:
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    if 300 <= response.status < 400:  # not followed, since the key would go along
        body = b"The server redirects to another address. Give that one as the base URL"
    return from_response(response.status, body.decode(errors="replace"), response.headers)
