"""The connection itself: TLS, and connections that are kept, dropped or replaced."""

import asyncio
import ssl
import subprocess

import pytest
from model_harness import CHAT, retry_of, talking_to

from minikit.models.client import read_events
from scripted import Call, Fault, ScriptedModel
from typedefs import ModelError


@pytest.fixture
def secure_model(cli, tmp_path):
    """The scripted model behind TLS, and the file that vouches for it."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ScriptedModel(tls=context) as model:
        cli.env["MINI_AGENT_BASE_URL"] = model.url
        yield model, certificate


def test_https_is_verified_and_one_connection_serves_every_step(cli, secure_model):
    model, certificate = secure_model
    model.script(Call("Bash", command="head -c 20000 /dev/zero | tr '\\0' x"), "Done.")
    assert "SSL_CERT_FILE" in cli.fails("-p", "go") and model.requests == []
    cli.env["SSL_CERT_FILE"] = str(certificate)
    other_name = model.url.replace("127.0.0.1", "localhost")
    assert "CERTIFICATE_VERIFY_FAILED" in cli.fails("-p", "go", "--base-url", other_name)
    assert cli.run("-p", "go").stdout == "Done.\n"
    assert len({seen.connection for seen in model.requests}) == 1


def test_a_connection_that_the_server_closed_is_replaced_without_a_retry(cli, model):
    def hang_up() -> str:
        model.hang_up()
        return "done"

    model.script(Call("hang_up"), Call("Bash", command="true"), "Done.")
    assert cli.turn("go", tools=[hang_up]).text == "Done."
    assert "Retrying" not in [type(event).__name__ for event in cli.events]
    assert len({seen.connection for seen in model.requests}) == 2


@pytest.mark.anyio
async def test_a_whole_reply_stands_though_its_connection_then_breaks():
    async def chunks():
        yield b'data: {"last": true}\n\n'
        raise ConnectionResetError

    seen = []
    await read_events(chunks(), lambda event: seen.append(event) or event["last"], 60)
    assert seen == [{"last": True}]
    with pytest.raises(ConnectionResetError):
        await read_events(chunks(), lambda event: False, 60)


@pytest.mark.anyio
async def test_a_kept_connection_that_closes_under_a_request_is_retried():
    async with talking_to(CHAT, max_retries=1) as talk:
        talk.script("First.", Fault.closed(), "Second.", Fault.closed(), Fault.closed())
        await talk.ask("Go.")
        assert (await talk.ask("More.")).text == "Second."
        with pytest.raises(ModelError, match="broke"):
            await talk.ask("More.")


@pytest.mark.anyio
async def test_a_stream_of_nothing_but_comments_has_stalled():
    async with talking_to(CHAT, timeout=0.2) as talk:
        talk.script(Fault.comments())
        async with asyncio.timeout(5):
            assert "nothing for 0.2 seconds" in (await retry_of(talk)).reason


@pytest.mark.anyio
async def test_gzip_that_was_not_asked_for_is_decoded():
    async with talking_to(CHAT) as talk:
        talk.server.compresses = True
        talk.script("Plain.", Fault(400, "In words"))
        assert (await talk.ask("Go.")).text == "Plain."
        with pytest.raises(ModelError, match="In words"):
            await talk.ask("More.")
