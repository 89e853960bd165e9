"""WebFetch's charset labels, and SOCKS proxies for it and for model requests."""

import socket
import threading
from socketserver import StreamRequestHandler, TCPServer

import pytest


@pytest.mark.parametrize(
    ("kind", "body", "text"),
    [
        ("text/html; charset=iso-8859-1", b"\x93a\x94", "“a”"),
        ("text/plain; charset=US-ASCII", b"\x93a\x94", "“a”"),
        ("text/html; charset=none", b"<meta charset=latin1>\x93a\x94", "“a”"),
        ("text/html; charset=latin1", "“a”".encode("utf-8-sig"), "“a”"),
        ("text/plain; charset=x-sjis", "①".encode("cp932"), "①"),
        ("text/plain; charset=gb2312", "镕".encode("gbk"), "镕"),
    ],
)
def test_a_label_means_what_it_does_to_a_browser(local, site, kind, body, text):
    assert text in local.ok("WebFetch", url=site.page("/", body, kind), prompt="?")


class Socks(StreamRequestHandler):
    """Takes a connection for any name to the port that it asks for on loopback."""

    rbufsize = 0

    def handle(self):
        self.rfile.read(3)
        self.wfile.write(b"\5\0")
        port = int.from_bytes(self.request.recv(300)[-2:])
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", port)) as target:
            threading.Thread(target=copy, args=(self.request, target), daemon=True).start()
            copy(target, self.request)


def copy(source, target):
    try:
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        return


@pytest.fixture
def socks():
    with TCPServer(("127.0.0.1", 0), Socks) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
def test_web_fetch_goes_through_socks(local, site, socks, scheme):
    url = site.page("/", "arrived").replace("127.0.0.1", "site.test")
    proxied = local.restarted(ALL_PROXY=f"{scheme}://{socks}")
    assert "arrived" in proxied.ok("WebFetch", url=url, prompt="?")


def test_a_proxy_that_does_not_apply_is_not_looked_at(local, site, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    proxied = local.restarted(ALL_PROXY="socks4://127.0.0.1:1")
    assert "arrived" in proxied.ok("WebFetch", url=site.page("/", "arrived"), prompt="?")


@pytest.mark.slow
def test_a_model_request_goes_through_socks(cli, model, socks):
    cli.env["ALL_PROXY"] = f"socks://{socks}"
    model.script("arrived")
    assert cli.turn("go", base_url=model.url.replace("127.0.0.1", "model.test")).text == "arrived"
