"""The service stops without a traceback, whatever its clients are doing."""

import signal
import socket
import threading

import httpx2
import pytest
from web_service import events_in, take

from scripted import Say

pytestmark = pytest.mark.slow


def test_the_stream_of_an_unfinished_job_is_ended_properly(service, model):
    held = threading.Event()
    model.script(Say("Still going", pause=held))
    id = service.http.post("/api/jobs", json={"prompt": "Take your time"}).json()["id"]
    with service.http.stream("GET", f"/api/jobs/{id}/events") as response:
        events = events_in(response.iter_lines())
        take(events, "TextDelta")
        service.process.terminate()
        list(events)  # it raises if the stream is cut off
    held.set()
    service.process.wait(60)
    assert service.stop() == 0


@pytest.mark.parametrize("is_impatient", [False, True])
def test_a_request_that_never_ends_is_cut_off(service, is_impatient):
    with socket.create_connection(("127.0.0.1", service.port)) as client:
        client.sendall(
            f"POST /api/conversations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            f"Authorization: Bearer {service.token}\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert b"100" in client.recv(100)
        service.process.send_signal(signal.SIGINT)
        if is_impatient:
            with pytest.raises(httpx2.TransportError):
                while True:
                    service.http.get("/healthz", headers={"Connection": "close"})
            service.process.send_signal(signal.SIGINT)
        service.process.wait(60)
        assert service.stop() == 0
