"""What mini-agent stands on."""

import os
import sys

__version__ = "0.2.0"


def _refuse_shadows() -> None:
    """Our top-level modules have common names, and a stranger in their place fails obscurely."""
    home = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    for name in ("adapter", "typedefs", "core_tools"):
        # Importing importlib for this would delay the prompt.
        spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
        if spec and spec.origin and os.path.dirname(os.path.realpath(spec.origin)) != home:
            raise ImportError(
                f"{spec.origin} shadows mini-agent's own module '{name}'. "
                "Rename it, or take its folder off the import path (python -P, PYTHONPATH)."
            )


_refuse_shadows()
