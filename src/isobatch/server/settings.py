"""A server's settings. None of them can change a result, apart from the model, its precision and the date."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path

from isobatch.errors import SetupError, count_of, excerpt
from isobatch.loading.options import EngineOptions
from isobatch.protocol.dialects.chat_template import DEFAULT_DATE

RANGES = {
    "token_gap": (1, 600_000),
    "pace": (1, 60_000),
    "drain": (0, 86_400),
    "batch_hours": (0.0001, 24 * 365),
    "privacy_epsilon": (0.001, 1000),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    revision: str | None = None
    date: datetime.date = DEFAULT_DATE
    engine: EngineOptions = field(default_factory=EngineOptions)
    aliases: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8000
    data: Path = Path("isobatch-data")
    tenants: Path | None = None
    allow_no_keys: bool = False
    token_gap: float | None = None
    """In milliseconds, as is `pace`."""
    pace: float | None = None
    pace_prompt: int = 16
    drain: float = 30
    batch_hours: float = 24
    privacy_epsilon: float = 4
    privacy_horizon: int = 1 << 16
    shares_cache: bool = False
    """Lets tenants share prefixes, which leaks prompts. It is the timing audit's control, and no option."""

    def __post_init__(self) -> None:
        count_of("port", self.port, 0, 65535)
        count_of("pace-prompt", self.pace_prompt)
        count_of("privacy-horizon", self.privacy_horizon, most=1 << 30)
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("token_gap", "pace"):
                continue
            if type(value) not in (int, float) or not least <= value <= most:
                option = name.replace("_", "-")
                raise SetupError(f"--{option} is {excerpt(value)}, but must be from {least} to {most:,}.")
