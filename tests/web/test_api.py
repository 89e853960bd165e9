"""Conversations through the service's routes."""

import json
import threading

import pytest

from harness import KEY
from scripted import Call, Say

pytestmark = pytest.mark.slow


def test_a_message_starts_a_run_whose_events_are_numbered(service, model, project):
    model.script(Call("Write", file_path="a.txt", content="one\n"), "Written.")
    id = service.create()
    service.send(id, "Write it")
    events = service.events(id)
    assert events[-1]["outcome"]["text"] == "Written."
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert service.events(id, after=3) == events[3:]
    assert (project / "a.txt").read_text() == "one\n"
    [row] = service.http.get("/api/conversations").json()["conversations"]
    assert (row["id"], row["title"], row["status"]) == (id, "Write it", "idle")
    assert service.address == f"{service.url}/#token={service.token}"
    assert service.http.get("/openapi.json").status_code == 200


def test_a_question_waits_and_only_its_first_answer_counts(service, model, project):
    model.script(Call("Write", file_path="a.txt", content="one\n"), "Written.")
    id = service.create(permission_mode="manual")
    service.send(id, "Write it")
    question = service.events(id, until="Asked")[-1]["question"]
    assert statuses(service) == ["waiting"]
    assert service.post(id, "undo").json()["error"]["code"] == "busy"
    assert service.post(id, "answers", question_id=question["id"], approved=True).is_success
    second = service.post(id, "answers", question_id=question["id"], approved=False)
    assert (second.status_code, second.json()["error"]["code"]) == (409, "question_closed")
    service.events(id)
    assert (project / "a.txt").exists()


def test_messages_steer_in_order_and_a_run_can_be_stopped(service, model, cli):
    cli.write("notes.txt", "The code is 4711.")
    go_on, never = threading.Event(), threading.Event()
    model.script(Say("One.", pause=go_on), "Two.", Say("Three.", pause=never))
    id = service.create()
    assert service.send(id, "First") == {"steered": False}
    service.events(id, until="TextDelta")
    assert service.send(id, "Also read @notes.txt") == {"steered": True}
    go_on.set()
    events = service.events(id)
    assert [(e["text"], e["steered"]) for e in events if e["type"] == "Prompted"] == [
        ("First", False),
        ("Also read @notes.txt", True),
    ]
    assert "4711" in "".join(cli.last.texts)

    blocks = [{"type": "text", "text": "Third"}]
    assert service.post(id, "messages", content=blocks).status_code == 202
    service.events(id, until="TextDelta", after=events[-1]["id"])
    earlier, now = events[-2]["id"], service.get(id).json()["seen"]
    assert service.post(id, "interrupt", seen=earlier).status_code == 409
    assert service.post(id, "interrupt", seen=now).json()["outcome"]["status"] == "interrupted"
    assert service.post(id, "commands", text="/undo", seen=earlier).status_code == 409
    assert service.post(id, "interrupt").json() == {"outcome": None}
    never.set()


def test_diff_report_undo_and_commands(service, model, project):
    service.cli.git("init", "-q")
    model.script("Hello.", Call("Write", file_path="a.txt", content="one\n"), "Written.")
    id = service.create()
    service.send(id, "Hi")
    seen = service.events(id)[-1]["id"]
    service.send(id, "Write it")
    seen = service.events(id, after=seen)[-1]["id"]
    assert "+one" in service.get(id, "diff").json()["diff"]
    assert "Written." in service.get(id, "report").text
    assert service.get(id, "context").json()["total"] > 0
    assert service.http.get("/api/files?q=a.t").json() == {"files": ["a.txt"]}

    assert service.post(id, "undo").json()["removed"] == ["a.txt"]
    seen = service.events(id, until="Reset", after=seen)[-1]["id"]
    redrawn = service.events(id, until="StateChanged", after=seen)
    assert [e["text"] for e in redrawn if e["type"] in ("Prompted", "TextDelta")] == [
        "Hi",
        "Hello.",
    ]

    assert "plan" in [entry["name"] for entry in service.get(id, "commands").json()["commands"]]
    [shown] = service.post(id, "commands", text="!echo hi").json()["output"]
    assert (shown["kind"], shown["text"]) == ("verbatim", "hi")
    assert "/help" in service.post(id, "commands", text="/nonesuch").json()["error"]["message"]
    another = service.post(id, "commands", text="/clear").json()["conversation"]
    assert service.get(another).json()["conversation"] == another != id
    assert service.get(id).json()["conversation"] == id


def test_refusals_are_json_with_a_code(serve, model):
    service = serve("--max-running", 1, "--max-streams", 1)
    http, path, id = service.http, "/api/conversations", service.create()

    def refusal(response):
        body = response.json()
        assert body.keys() == {"error"} and body["error"].keys() == {"code", "message"}
        return response.status_code, body["error"]["code"]

    for token in (None, "wrong"):
        with service.client(token) as stranger:
            assert refusal(stranger.post(path, content="{")) == (401, "unauthorized")
            assert stranger.get("/readyz").status_code == 200
    assert refusal(http.get(path, headers={"Host": "example.test"})) == (403, "foreign_host")
    assert refusal(http.get(path, headers={"Origin": "null"})) == (403, "foreign_origin")
    assert http.get(path, headers={"Origin": service.url}).status_code == 200
    assert refusal(service.get("nonesuch")) == (404, "not_found")
    assert refusal(http.delete(path)) == (405, "method_not_allowed")
    assert refusal(service.post(id, "messages", text=" ")) == (422, "invalid_request")
    ahead = http.get(f"{path}/{id}/events", headers={"Last-Event-ID": "99"})
    assert refusal(ahead) == (409, "unknown_event")
    large = b" " * (http.get("/api/info").json()["limits"]["body_bytes"] + 1)
    assert refusal(http.post(path, content=large)) == (413, "too_large")
    assert refusal(http.post(path, content=iter([large]))) == (413, "too_large")

    held = threading.Event()
    model.script(Say("Wait.", pause=held))
    service.send(id, "Go")
    second = service.post(service.create(), "messages", text="Go")
    assert refusal(second) == (429, "too_many_running")
    with service.stream(id) as events:
        next(events)
        assert refusal(service.get(id, "events")) == (429, "too_many_streams")
    held.set()


@pytest.mark.bypass
def test_the_token_and_keys_reach_no_command_and_no_log(cli, serve, model):
    cli.write("key.txt", KEY)
    service = serve()
    model.script(Call("Bash", command="env; cat key.txt"), "Seen.")
    id = service.create()
    service.send(id, "Look")
    told = json.dumps(service.events(id))
    assert "HOME=" in told
    assert service.token not in told
    assert KEY not in told


def test_with_no_model_it_says_what_to_do(cli, serve):
    cli.env = {name: cli.env[name] for name in ("HOME", "PATH", "LANG")}
    service = serve()
    assert "ANTHROPIC_API_KEY" in service.http.get("/api/info").json()["problem"]
    assert "ANTHROPIC_API_KEY" in service.http.post("/api/conversations").json()["error"]["message"]
    assert "ANTHROPIC_API_KEY" in service.errors.read_text()


def statuses(service):
    return [row["status"] for row in service.http.get("/api/conversations").json()["conversations"]]
