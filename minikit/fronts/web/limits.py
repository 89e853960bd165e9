"""How much the service takes on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 16 * 1024**2
    running: int = 256  # conversations at work, for each user
    streams: int = 512  # for each user
    idle_seconds: float = 300  # until an agent is closed, which frees its transcript
