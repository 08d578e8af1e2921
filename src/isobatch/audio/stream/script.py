"""Changes of settings, from the page or from a script that has them in time."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from isobatch.errors import SetupError

LONGEST_SECONDS, LARGEST_SCRIPT = 3600, 16_000_000

Share = Annotated[float, Meta(ge=0, le=1)]
Scale = Annotated[float, Meta(ge=0, le=2)]
Seconds = Annotated[float, Meta(ge=0, le=LONGEST_SECONDS)]
Points = Meta(min_length=1, max_length=100_000)

DEFAULTS: dict[str, Any] = {"strength": 0.5, "seed": 0, "prompt": "", "migrate": False, "bend": 1.0}
# What each shared control is nearest to while it is not set.
NEUTRAL = {"velocity": 1.0, "noise": 0.0, "pull": 0.0, "blend": 1.0}


class Changes(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A list is a curve, of points spread evenly over the loop. None clears a shared control."""

    strength: Share | UnsetType = UNSET
    seed: Annotated[int, Meta(ge=0, le=2**53)] | UnsetType = UNSET
    prompt: Annotated[str, Meta(max_length=4096)] | UnsetType = UNSET
    migrate: bool | UnsetType = UNSET
    bend: Scale | UnsetType = UNSET
    velocity: Scale | Annotated[list[Scale], Points] | UnsetType | None = UNSET
    noise: Share | Annotated[list[Share], Points] | UnsetType | None = UNSET
    pull: Share | Annotated[list[Share], Points] | UnsetType | None = UNSET
    blend: Share | Annotated[list[Share], Points] | UnsetType | None = UNSET

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name in (*DEFAULTS, *NEUTRAL) if (value := getattr(self, name)) is not UNSET}


class Event(Changes, kw_only=True):
    at: Seconds = 0
    over: Seconds = 0
    """Numbers and curves glide to their new values in this time."""


class Script(msgspec.Struct, forbid_unknown_fields=True):
    events: list[Event]
    seconds: Annotated[float, Meta(gt=0, le=LONGEST_SECONDS)] | None = None
    isobatch_script: Literal[1] = 1


def read_script(path: Path) -> Script:
    try:
        with path.open("rb") as file:
            if len(content := file.read(LARGEST_SCRIPT + 1)) > LARGEST_SCRIPT:
                raise SetupError(f"{path} is larger than {LARGEST_SCRIPT // 10**6} MB.")
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return msgspec.json.decode(content.decode(encoding), type=Script)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"{path} is not a control script: {error}") from error
