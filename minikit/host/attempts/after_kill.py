"""A program that runs if the agent is killed, so that the project never keeps half of a winner."""

import sys
from pathlib import Path

from minikit.host.transcript.writer import Transcript
from minikit.workspace.undo.restore import recover
from minikit.workspace.undo.store import Store


def command(store: Store, project: Path) -> list[str]:
    source = f"PYTHONPATH={Path(__file__).parents[3]}"
    return ["env", source, sys.executable, "-m", __name__, str(store.folder), str(project)]


if __name__ == "__main__":
    recover(Store(Path(sys.argv[1])), Path(sys.argv[2]), Transcript.is_committed_at)
