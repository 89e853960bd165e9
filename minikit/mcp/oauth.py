"""One server's OAuth tokens: where they are kept, and how they get onto its requests.

The SDK discovers, registers, refreshes and locks. Nothing here waits for a person: see login.py.
"""

import asyncio
import hashlib
import logging
import os
import re
import shlex
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp.client import oauth
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters

from minikit.common.paths import tokens_folder
from minikit.config.servers import OAuthEntry, ServerSpec

TOKEN_TYPE = "urn:ietf:params:oauth:token-type"
WELL_KNOWN = r"/\.well-known/(oauth-authorization-server|openid-configuration)"
EXCHANGE_SECONDS = 30.0


def uses_oauth(spec: ServerSpec) -> bool:
    """Credentials that the user wrote are sent as they are."""
    has_header = any(name.lower() == "authorization" for name in spec.headers)
    return bool(spec.url) and not has_header and not urlsplit(spec.url).username


def silence_sdk_logs() -> None:
    """Without a handler, the SDK's tracebacks would go to our stderr."""
    for name in ("mcp", "client"):
        if not logging.getLogger(name).handlers:
            logging.getLogger(name).addHandler(logging.NullHandler())


class LoginNeededError(oauth.OAuthError):
    """The server refused, and a sign-in would cure that."""


class _Store(oauth.FileOAuthStore):
    """Touches no file until there is something to keep, since most servers need no tokens."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self.folder = folder

    async def get(self, key: oauth.StoreKey) -> str | None:
        return await super().get(key) if os.path.isdir(self.folder) else None

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        for folder in (self.folder.parent, self.folder):
            await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
        return await super().compare_and_set(key, expected, value, ttl)


class Credentials(httpx2.Auth):
    """Tokens belong to the server's exact URL, so another entry of the same name gets none."""

    def __init__(self, spec: ServerSpec, environ: Mapping[str, str]) -> None:
        self.spec = spec
        self.entry = entry = spec.oauth
        self.refusal: str | None = None  # set while a sign-in is needed; it names the cure
        self.secrets = {entry.clientSecret, entry.idToken} - {""}  # and each token once it is sent
        self.challenge: oauth.Challenge | None = None  # what the server last asked for
        self._issuer = entry.issuer or re.sub(WELL_KNOWN, "", entry.authServerMetadataUrl)
        name = hashlib.sha256(spec.url.encode()).hexdigest()[:32]
        self._store = _Store(tokens_folder(environ) / name)
        self._challenge_file = self._store.folder / "challenge.json"
        self._plain_app = self._new_app(None)
        self._app = self._new_app(self._settings)

    @property
    def auth(self) -> oauth.UserAuth:
        return self._app.auth(self.spec.url, user_id="local")

    @property
    def has_fixed_redirect(self) -> bool:
        """Whether the address to come back to was registered by hand, and so is Claude Code's."""
        entry = self.entry
        return bool(entry.clientId or entry.callbackPort or entry.clientMetadataUrl)

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        try:
            async with aclosing(self.auth.async_auth_flow(request)) as flow:
                request = await anext(flow)
                while True:
                    self.secrets.update(request.headers.get("Authorization", "").split()[1:])
                    request = await flow.asend((yield request))
        except StopAsyncIteration:
            if request.method == "POST":
                self.refusal = None
        except oauth.AuthorizationRequiredError as error:
            if request.method != "POST" and self.spec.transport != "sse":
                raise  # only the optional stream of notifications, or the closing DELETE
            await self._note_refusal(error)
            raise LoginNeededError(self.refusal) from None
        except oauth.OAuthError as error:
            error.args = (self.explain(error),)
            raise

    async def prepare_login(self) -> None:
        """Claude Code's entries name no issuer, so their client goes with the server's own."""
        if self.entry.clientId and not await self._known_issuer():
            found = await self.auth.discover()
            self._issuer = found.authorization_server.issuer
        with suppress(OSError, ValueError):
            self.challenge = oauth.Challenge.model_validate_json(self._challenge_file.read_bytes())

    def forget_refusal(self) -> None:
        self.refusal = self.challenge = None
        with suppress(OSError):
            self._challenge_file.unlink()

    def explain(self, error: oauth.OAuthError) -> str:
        """The SDK's advice is for programmers, so ours takes its place."""
        cause = re.split(r"\. (?=To |If |Use )", str(error))[0]
        if isinstance(error, oauth.PreRegistrationRequiredError):
            return (
                f"{error.issuer} does not register clients by itself. Register one there, and "
                'give its "clientId" and "callbackPort" in the "oauth" of the server\'s entry'
            )
        if error.reason == "issuer_mismatch":
            return (
                "its authorization server's metadata names another issuer. If you trust the "
                'server, set "skipIssuerCheck": true in the "oauth" of its entry'
            )
        if error.reason.startswith("store"):
            return f"its tokens cannot be kept ({cause}). Check or remove {self._store.folder}"
        if error.error_code == "invalid_client" or error.reason == "issuer_not_listed":
            return f'{cause}. Check the "oauth" of its entry'
        return cause

    async def _note_refusal(self, error: oauth.AuthorizationRequiredError) -> None:
        self.refusal, self.challenge = self._ask_for_login(error), error.challenge
        if error.challenge and error.challenge.insufficient_scope:
            # Only this refusal names the scopes, and another process may do the signing in.
            with suppress(OSError):
                text = error.challenge.model_dump_json()
                await asyncio.to_thread(self._challenge_file.write_text, text)

    def _ask_for_login(self, error: oauth.AuthorizationRequiredError) -> str:
        name = shlex.quote(self.spec.name)
        same_flags = "" if self.spec.prefixed else " with the same --mcp"
        cure = f"Enter /mcp login {name}, or run mini-agent --mcp-login {name}{same_flags}"
        if error.reason == "insufficient_scope":
            return f"it needs a sign-in that grants more. {cure}"
        status = f" ({error.response.status_code})" if error.response else ""
        return f'it needs a sign-in{status}. {cure}. A fixed token goes in its entry\'s "headers"'

    def _new_app(self, settings: oauth.ServerSettingsLookup | None) -> oauth.OAuthApp:
        return oauth.OAuthApp(
            "mini-agent",
            store=self._store,
            client_metadata_url=self.entry.clientMetadataUrl or None,
            server_settings=settings,
            http_client_factory=self._new_client,
        )

    def _new_client(self) -> httpx2.AsyncClient:
        # A proxy cannot reach this machine, but a server here may have its issuer elsewhere.
        direct = {f"all://{host}": None for host in ("localhost", "127.0.0.1", "[::1]")}
        return httpx2.AsyncClient(mounts=direct)

    async def _known_issuer(self) -> str:
        """Once signed in, the client's secret goes to that issuer alone until the sign-out."""
        if self._issuer:
            return self._issuer
        tokens = await self._plain_app.auth(self.spec.url, user_id="local").get_tokens()
        return tokens.authorization_server.issuer if tokens else ""

    async def _settings(self, context: oauth.AuthContext) -> oauth.ServerSettings:
        entry, client = self.entry, None
        if entry.clientId and (issuer := await self._known_issuer()):
            client = oauth.RegisteredClient(
                issuer=issuer,
                client_id=entry.clientId,
                client_secret=entry.clientSecret or None,
                assertion_provider=_signer(entry),
            )
        grants: dict[str, oauth.Grant] = {
            "client_credentials": oauth.client_credentials,
            "token_exchange": oauth.jwt_bearer(self._exchange_id_token),
        }
        grant = grants.get(entry.grantType)
        return oauth.ServerSettings(
            client=client,
            issuer=self._issuer or None,
            grant=grant,
            scopes=entry.scopes.split() or ([] if grant else None),
            skip_issuer_metadata_validation=entry.skipIssuerCheck,
            allow_fixed_redirect_uri=self.has_fixed_redirect,
        )

    async def _exchange_id_token(self, context: oauth.GrantContext) -> str:
        """The company's identity provider vouches for the user to this server (RFC 8693)."""
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": f"{TOKEN_TYPE}:id-jag",
            "subject_token_type": f"{TOKEN_TYPE}:id_token",
            "subject_token": self.entry.idToken,
            "audience": context.issuer,
            "resource": context.resource,
            "scope": " ".join(context.scopes),
            "client_id": self.entry.idpClientId,
        }
        given = {key: value for key, value in form.items() if value}
        async with self._new_client() as client:
            reply = await client.post(self.entry.idpTokenUrl, data=given, timeout=EXCHANGE_SECONDS)
        if not reply.is_success:
            raise oauth.OAuthError(
                f'the identity provider answered {reply.status_code}. Check the "idToken"'
            )
        return str(reply.json()["access_token"])


def _signer(entry: OAuthEntry) -> oauth.AssertionProvider | None:
    if not entry.privateKey:
        return None
    return SignedJWTParameters(
        issuer=entry.clientId,
        subject=entry.clientId,
        signing_key=entry.privateKey,
        signing_algorithm=entry.signingAlgorithm,
    ).create_assertion_provider()
