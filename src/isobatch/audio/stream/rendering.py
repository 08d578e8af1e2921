"""Playing a control script into a file. A tick is a fixed length of sound, so a script repeats."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from isobatch.audio.files import write_sound
from isobatch.audio.stream.player import Player
from isobatch.audio.stream.script import NEUTRAL, Event, Script
from isobatch.errors import SetupError
from isobatch.outputs import writing

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10
GLIDING = ("strength", "bend", *NEUTRAL)
# An event at 0.6 s belongs to the tick at 3 * 0.2 s, whichever way that rounds.
SLACK = 1e-9


class Glide(NamedTuple):
    event: Event
    start: Any
    end: Any


def render(player: Player, script: Script, output: Path) -> dict[str, float]:
    codec, events = player.model.codec, script.events
    for number, event in enumerate(events, 1):
        try:
            player.check(event.given)
        except SetupError as error:
            raise SetupError(f"Event {number} of the script: {error}") from error
    # By default, one whole loop is heard with the last settings.
    last = max((event.at + event.over for event in events), default=0)
    seconds = script.seconds or last + player.loop.frames * codec.hop / codec.rate
    if last > seconds:
        log.warning("The script's events go on to %g s, but it ends at %g s.", last, seconds)
    sound = torch.empty(codec.channels, max(round(seconds * codec.rate), 1))
    started = reported = time.monotonic()
    parts = sound.split(player.stride * codec.hop, 1)
    for tick, (part, changes) in enumerate(zip(parts, changes_of(events, player), strict=False)):
        player.change(changes)
        part.copy_(player.play()[:, : part.shape[1]])
        if time.monotonic() > reported + PROGRESS_SECONDS:
            log.info("%.0f%% is rendered", 100 * tick / len(parts))
            reported = time.monotonic()
    speed = seconds / (time.monotonic() - started)
    with writing(output.parent):
        write_sound(output, sound.numpy(), codec.rate)
    return {"seconds": seconds, "times_real_time": speed, "ticks": player.ticks, "results": player.results}


def changes_of(events: list[Event], player: Player) -> Iterator[dict[str, Any]]:
    """For each tick. A later event takes over a glide from where it has got to."""
    waiting, glides, tick = deque(sorted(events, key=lambda event: event.at)), dict[str, Glide](), 0
    while True:
        now, changes = tick * player.tick_seconds + SLACK, dict[str, Any]()
        while waiting and waiting[0].at <= now:
            for name, end in (event := waiting.popleft()).given.items():
                start = (player.settings | changes).get(name)
                if name in glides:
                    start = _part_way(name, glides.pop(name), event.at, player)
                if event.over and name in GLIDING:
                    glides[name] = Glide(event, start, end)
                else:
                    changes[name] = end
        changes |= {name: _part_way(name, glide, now, player) for name, glide in glides.items()}
        glides = {name: each for name, each in glides.items() if now < each.event.at + each.event.over}
        yield changes
        tick += 1


def _part_way(name: str, glide: Glide, now: float, player: Player) -> Any:
    if (share := (now - glide.event.at) / glide.event.over) >= 1:
        return glide.end
    if name not in NEUTRAL:
        return glide.start + share * (glide.end - glide.start)
    start, end = (player.curve(NEUTRAL[name] if each is None else each) for each in glide[1:])
    return start.lerp(end, share).tolist()
