"""A scripted model server on loopback that is as strict as the real services.

with ScriptedModel() as model:
    model.script(Say("Looking.", Call("Read", file_path="a")), "The answer.")
    ...  # point the agent at model.url
    assert model.requests[1].results[0].text == "..."
"""

from scripted.server import ScriptedModel
from scripted.steps import Call, Fault, Result, Say, Seen

__all__ = ["Call", "Fault", "Result", "Say", "ScriptedModel", "Seen"]
