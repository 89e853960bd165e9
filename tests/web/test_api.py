"""Conversations through the service's routes."""

from scripted import Call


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
