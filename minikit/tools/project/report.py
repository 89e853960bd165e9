"""The resource setup://report: which files set the agent up, and which were passed over."""

from dataclasses import replace

from minikit.common.text import valid_unicode
from minikit.tools.project import definitions, instructions, unused
from minikit.tools.workspace import Call, printable
from typedefs import Json


def report(asked: Call) -> Json:
    """It quotes no file, and leaves no warning for the next prompt."""
    workspace = replace(asked.workspace, warnings=[])
    call = replace(asked, workspace=workspace, ignored={})
    files = instructions.load(call).paths + [rule.path for rule in workspace.scoped_rules or ()]
    loaded = []
    for path in dict.fromkeys(files):
        kind = "rule" if instructions.is_rule(workspace, path) else "instructions"
        loaded.append((kind, workspace.show(path), path))
    for kind, known in (
        ("skill", definitions.skills(call)),
        ("agent", definitions.agents(call)),
        ("command", definitions.commands(call)),
    ):
        loaded += [(kind, name, known[name].path) for name in sorted(known)]
    unused.name_all(call)
    return {
        "loaded": [
            {"kind": kind, "name": name, "path": printable(str(path))}
            for kind, name, path in loaded
        ],
        "ignored": [
            {"path": printable(str(path)), "reason": valid_unicode(reason)}
            for path, reason in call.ignored.items()
        ],
    }
