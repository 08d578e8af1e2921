"""The engine's settings. Only `precision` can change a result."""

from dataclasses import dataclass

from isobatch.errors import SetupError, count_of, excerpt

PRECISIONS = ("auto", "f32", "bf16", "int8")
DEVICES = ("auto", "cpu")
LIMITS = {"threads": 1024, "step_tokens": 2**31, "max_running": 2**31, "kv_tokens": 2**31}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """A number left as None is chosen to suit the machine."""

    precision: str = "auto"
    device: str = "auto"
    threads: int | None = None
    step_tokens: int | None = None
    max_running: int | None = None
    kv_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, known in (("precision", PRECISIONS), ("device", DEVICES)):
            if (value := getattr(self, name)) not in known:
                raise SetupError(f"--{name} is {excerpt(value)}, but must be one of {', '.join(known)}.")
        for name, limit in LIMITS.items():
            if (value := getattr(self, name)) is not None:
                count_of(name.replace("_", "-"), value, most=limit)
