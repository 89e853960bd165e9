"""The HTTP client, and all else that an agent keeps from one request to the next.

httpx2 is slow to import, so it is imported in a thread when the first client is made.
"""

import asyncio
import json
import math
import ssl
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from contextvars import Context
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from minikit.common.addresses import proxy_for
from minikit.models.encoding import encode_body
from minikit.models.failures import Failure, from_event, from_response
from minikit.models.litellm_route import import_litellm
from minikit.models.model import Model
from minikit.models.repair import History
from minikit.models.tokens import estimate_tokens
from typedefs import Json, Request

if TYPE_CHECKING:
    import httpx2

    from minikit.models.local.processes import Engine

CONNECT_TIMEOUT = 15.0
DISCOVERY_TIMEOUT = 2.0
DRAIN_TIMEOUT = 1.0
KEEP_ALIVE = 90.0  # longer than most tools run, so that a step seldom pays for a handshake
MAX_ERROR_BYTES = 64_000
MAX_HISTORIES = 16

_LOADING = threading.Lock()  # so that agents which start together load the certificates once
MIN_OUTPUT_TOKENS = 1024  # with less room than this, it is the prompt that must shrink


class ClientOptions(NamedTuple):
    """Requests with the same options share a client."""

    proxy: str | None
    uses_tls: bool
    ca_file: str | None
    ca_folder: str | None


class Connections:
    """The HTTP clients and the engines of one agent, each made when it is first needed."""

    def __init__(self) -> None:
        self._clients: dict[ClientOptions, httpx2.AsyncClient] = {}
        self._engines: dict[tuple[Path, int], Engine] = {}
        self._histories: dict[tuple[str, Model], History] = {}  # the latest used comes last
        self._answered: set[str] = set()  # the URLs to which a connection may have been kept
        self._lock = asyncio.Lock()
        self.rate_limits = RateLimits()

    async def warm_up(self, *models: Model) -> None:
        """Loads what a request to these models needs. A failure is left for that request."""
        await asyncio.to_thread(import_httpx)
        for model in models:
            if model.direct and not model.is_embedded:
                with suppress(Failure):
                    await self._client(model, model.base_url or "https://")
            elif not model.is_embedded:
                with suppress(Exception):
                    await asyncio.to_thread(import_litellm)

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

    def engine(self, weights: Path, window: int, environ: Mapping[str, str]) -> "Engine":
        from minikit.models.local.processes import Engine

        return self._engines.setdefault((weights, window), Engine(weights, window, environ))

    async def get_json(
        self, model: Model, url: str, headers: dict[str, str], body: Json | None
    ) -> Any:
        """The JSON at `url`, by POST if there is a body. None unless it comes promptly."""
        try:
            client = await self._client(model, url)
        except Failure:
            return None
        import httpx2

        with suppress(httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            async with asyncio.timeout(DISCOVERY_TIMEOUT):
                method = "POST" if body else "GET"
                response = await client.request(method, url, headers=headers, json=body)
            return response.json() if response.status_code == 200 else None
        return None

    async def stream(
        self,
        model: Model,
        url: str,
        headers: dict[str, str],
        body: Json,
        read: Callable[[Json], bool],
    ) -> None:
        """Posts `body` and gives each event to `read`, which says whether that was the last."""
        client = await self._client(model, url)
        import httpx2

        host = urlsplit(url).netloc.rpartition("@")[2]
        try:
            request = client.build_request(
                "POST",
                url,
                headers={"content-type": "application/json", **headers},
                content=encode_body(body),
                timeout=httpx2.Timeout(model.timeout, connect=min(model.timeout, CONNECT_TIMEOUT)),
            )
            async with aclosing(await self._send(client, request)) as response:
                if response.status_code != 200:
                    raise await _failure(response)
                await read_events(response.aiter_bytes(), read, model.timeout)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            message = f"Cannot connect to {host} ({str(error) or 'timed out'})"
            if "CERTIFICATE_VERIFY_FAILED" in message:
                cure = "To trust a private authority, set SSL_CERT_FILE"
                raise Failure(f"{message}. {cure}", permanent=True) from None
            raise Failure(f"{message}. Check the address and the network") from None
        except (httpx2.TimeoutException, TimeoutError):
            raise Failure(f"{host} sent nothing for {model.timeout:g} seconds") from None
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise Failure(f"The base URL is not valid: {error}", permanent=True) from None
        except (httpx2.HTTPError, OSError) as error:
            reason = str(error) or type(error).__name__
            raise Failure(f"The connection to {host} broke ({reason})") from None

    async def _send(
        self, client: "httpx2.AsyncClient", request: "httpx2.Request"
    ) -> "httpx2.Response":
        """A server may close a kept connection just as it is used. That costs no retry."""
        import httpx2

        url = str(request.url)
        try:
            response = await client.send(request, stream=True)
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            if url not in self._answered:
                raise
            self._answered.remove(url)
            response = await client.send(request, stream=True)
        self._answered.add(url)
        return response

    async def _client(self, model: Model, url: str) -> "httpx2.AsyncClient":
        proxy = proxy_for(url, model.environ)
        options = ClientOptions(
            proxy,
            uses_tls="https" in (urlsplit(url).scheme, (proxy or "").partition(":")[0]),
            ca_file=model.environ.get("SSL_CERT_FILE") or None,
            ca_folder=model.environ.get("SSL_CERT_DIR") or None,
        )
        async with self._lock:
            if options not in self._clients:
                self._clients[options] = await asyncio.to_thread(_new_client, options)
        return self._clients[options]


@cache
def import_httpx() -> None:
    """With the parts that it would otherwise import on the event loop, at the first request."""
    import anyio

    import_module("httpx2")
    import_module("httpcore2")
    Context().run(anyio.run, anyio.sleep, 0)  # in a context where no loop is running


def _new_client(options: ClientOptions) -> "httpx2.AsyncClient":
    import_httpx()
    import httpx2

    try:
        with _LOADING:
            # Without TLS, False is how to tell httpx2 to load no certificates.
            verify = options.uses_tls and _ssl_context(options.ca_file, options.ca_folder)
        proxy = None
        if options.proxy:
            is_secure = verify and options.proxy.startswith("https:")
            proxy = httpx2.Proxy(options.proxy, ssl_context=(verify or None) if is_secure else None)
        return httpx2.AsyncClient(
            verify=verify,
            proxy=proxy,
            trust_env=False,
            headers={"user-agent": "mini-agent", "accept-encoding": "identity"},
            limits=httpx2.Limits(keepalive_expiry=KEEP_ALIVE),
        )
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        message = f"Check the proxy variables and SSL_CERT_FILE: {error}"
        raise Failure(message, permanent=True) from None


@cache
def _ssl_context(ca_file: str | None, ca_folder: str | None) -> ssl.SSLContext:
    """Shared by all agents, since loading certificates takes time and memory."""
    import httpx2

    if ca_file or ca_folder:
        return ssl.create_default_context(cafile=ca_file, capath=ca_folder)
    return httpx2.create_ssl_context(trust_env=False)


async def read_events(
    chunks: AsyncIterator[bytes], read: Callable[[Json], bool], timeout: float = math.inf
) -> None:
    """Raises TimeoutError when bytes keep coming, as comments do, but no event within `timeout`."""
    import httpx2

    last_event = time.monotonic()
    start = bytearray()  # of the answer, in case it holds no event

    async def content() -> AsyncIterator[bytes]:
        async for chunk in chunks:
            start.extend(chunk[: MAX_ERROR_BYTES - len(start)])
            yield chunk
            if time.monotonic() - last_event > timeout:
                raise TimeoutError
        yield b"\n\n"

    # Some servers mislabel the stream, or leave out its last blank line. httpx2 forgives neither.
    response = httpx2.Response(
        200,
        headers={"content-type": "text/event-stream"},
        content=content(),
        request=httpx2.Request("POST", ""),
    )
    has_events = False
    try:
        async with asyncio.timeout(None) as drain:
            async for event in httpx2.EventSource(response, max_event_size=None):
                has_events = True
                data = event.data.strip()
                if data == "[DONE]" or (data and _deliver(data, read)):
                    # Reading on to the end frees the connection for the next request.
                    drain.reschedule(asyncio.get_running_loop().time() + DRAIN_TIMEOUT)
                if data:
                    last_event = time.monotonic()
    except Exception:
        if drain.when() is None:  # otherwise the reply was whole, whatever came after
            raise
    if not has_events and start.strip() and not start.lstrip().startswith(b":"):
        raise _not_a_stream(start.decode(errors="replace"))


def _deliver(data: str, read: Callable[[Json], bool]) -> bool:
    try:
        return read(json.loads(data))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Failure(f"The server sent an event that cannot be read ({error!r})") from error


def _not_a_stream(text: str) -> Failure:
    try:
        return from_event(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        message = f"The server's answer is not a stream. Check the base URL. It began: {text}"
        return Failure(message, permanent=True)


async def _failure(response: "httpx2.Response") -> Failure:
    body = b""
    with suppress(Exception):  # the status stands, even if its explanation is cut off
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    if response.is_redirect:  # not followed, since the key would go along
        body = b"The server redirects to another address. Give that one as the base URL"
    return from_response(response.status_code, body.decode(errors="replace"), response.headers)


class RateLimits:
    """The limits that an agent has run into. None is stored, since an account's may be raised.

    Providers count the output that a request allows for, so even a short prompt can be over one.
    """

    def __init__(self) -> None:
        self._tokens: dict[str, int] = {}  # by the model's name

    def fit(self, model: Model, request: Request) -> Model:
        """The model, with no more output than its known limit leaves room for."""
        if model.name not in self._tokens:
            return model
        room = max(self._tokens[model.name] - estimate_tokens(request), MIN_OUTPUT_TOKENS)
        return _with_output(model, min(room, model.max_output_tokens))

    def learn(self, model: Model, failure: Failure) -> Model | None:
        """The model with less output, if that would mend the failure."""
        if not failure.over_rate_limit:
            return None
        limit, requested = failure.over_rate_limit
        self._tokens[model.name] = limit
        room = model.max_output_tokens - (requested - limit)
        # A little is held back, since the next request's count may differ.
        return _with_output(model, int(0.95 * room)) if room >= MIN_OUTPUT_TOKENS else None


def _with_output(model: Model, tokens: int) -> Model:
    options = replace(model.options, max_output_tokens=tokens)
    return replace(model, max_output_tokens=tokens, options=options)
