"""Training, scripts and the page, with a model of two hums."""

import contextlib
import http.client
import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from isobatch.audio.files import read_sound, write_sound
from isobatch.audio.stream import autoencoder, decode_window, flow, learning
from isobatch.audio.stream.autoencoder import HOP, RATE
from isobatch.audio.stream.loading import load_model
from isobatch.audio.stream.page import Page
from isobatch.audio.stream.player import Loop, Player
from isobatch.audio.stream.rendering import changes_of
from isobatch.audio.stream.script import Event
from isobatch.audio.stream.sources import read_loop
from isobatch.errors import SetupError
from support.sounds import audio, hum, report

LOW, HIGH = "low", "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    for name, pitch in ((LOW, 200), (HIGH, 1500)):
        write_sound(folder / f"{name}.wav", hum(pitch, 12, RATE)[None].numpy(), RATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learning, "AUTOENCODER_BATCH", (8, 4))
        patch.setattr(learning, "FLOW_BATCH", (8, 8))
        patch.setattr(learning, "LEARNING_RATE", 1e-2)
        for module, size in ((autoencoder, 32), (flow, 64)):
            patch.setattr(module, "Shape", lambda *given, kind=module.Shape, size=size: kind(*given, size))
        found = report("train", "stream", folder, "-o", folder / "model", "--steps", 350)
    assert found["prompts"] == [HIGH, LOW] and found["autoencoder_loss"] < 0.5
    return folder


@pytest.fixture
def player(folder):
    model = load_model(str(folder / "model"))
    return Player(model, read_loop(model.codec, 1, 0, folder / "low.wav", None), 8, 8, 3)


def rendered(folder, tmp_path, script, *options):
    (tmp_path / "script.json").write_text(script if isinstance(script, str) else json.dumps(script))
    given = ("--script", tmp_path / "script.json", "-o", tmp_path / "out.wav", "--overwrite", "--loop", 1)
    found = report("stream", folder / "model", *given, *options)
    return found, read_sound(tmp_path / "out.wav", RATE, 1)[0]


def high_share(sound):
    power = np.abs(np.fft.rfft(sound)) ** 2
    return power[1250 * len(sound) // RATE :].sum() / power.sum()


def test_a_script_moves_from_the_source_to_the_target_and_repeats(folder, tmp_path):
    script = {"seconds": 2.5, "events": [{"at": 1, "pull": 1, "blend": None}, {"blend": 0, "prompt": LOW}]}
    given = (script, "--source", folder / "low.wav", "--target", folder / f"{HIGH}.wav")
    found, sound = rendered(folder, tmp_path, *given)
    assert (found["ticks"], found["results"], len(sound)) == (29, 21, 2.5 * RATE)
    assert high_share(sound[:RATE]) < 0.2 and high_share(sound[-RATE:]) > 0.8
    np.testing.assert_array_equal(rendered(folder, tmp_path, *given)[1], sound)


def test_without_a_source_the_prompt_chooses_the_sound(folder, tmp_path):
    low, high = (rendered(folder, tmp_path, {"events": [{"prompt": name}]})[1] for name in (LOW, HIGH))
    assert len(low) == RATE and high_share(low) < 0.3 and high_share(high) > 0.7


def test_ticks_join_without_a_seam(player):
    sound = torch.cat([player.play() for _ in range(12)], 1)
    whole = decode_window(player.model.codec, player.latent, 0, 36, player.margin, looped=True)
    assert (sound - whole).norm() < 0.02 * whole.norm() < 0.1 * (sound.roll(HOP) - whole).norm()


def test_a_new_result_fades_in_under_the_old(player):
    player.play()
    player.change({"blend": 0.5})
    before, place = player.latent, player.position
    sound = torch.cat([player.play() for _ in range(2)], 1)[:, 3 * HOP :]
    old, new = (
        decode_window(player.model.codec, latent, place + 3, 3, player.margin, looped=True)
        for latent in (before, player.latent)
    )
    fade = torch.linspace(0, 1, HOP)
    assert (sound[:, :HOP] - old[:, :HOP].lerp(new[:, :HOP], fade)).norm() < 0.02 * (old - new)[
        :, :HOP
    ].norm()


@pytest.mark.parametrize("migrate", [False, True])
def test_only_a_migrated_strength_is_in_the_next_result(player, migrate):
    player.play()
    before = player.latent
    player.change({"strength": 0.1, "migrate": migrate})
    player.play(), player.play()
    assert torch.allclose(player.latent, before, atol=1e-3) != migrate


def test_more_training_leaves_the_latents_that_the_flow_knows(folder, tmp_path):
    given = ("train", "stream", folder / "low.wav", "-o", tmp_path, "--steps")
    saved = []
    for steps in (2, 5):
        audio(*given, steps)
        saved.append([(tmp_path / f"{name}.safetensors").read_bytes() for name in ("autoencoder", "flow")])
    assert saved[0][0] == saved[1][0] and saved[0][1] != saved[1][1]


def test_ctrl_c_while_it_plays_ends_it_cleanly(folder):
    command = [sys.executable, "-m", "isobatch", "audio", "stream", folder / "model", "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        connection = http.client.HTTPConnection(process.stdout.readline().split("/")[2])
        with contextlib.suppress(ConnectionError, http.client.IncompleteRead):
            for tick in itertools.count():
                connection.request("POST", "/tick", "{}")
                if tick == 2:
                    process.send_signal(signal.SIGINT)
                connection.getresponse().read()
        connection.close()
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize("depth", [1, 2, 3, 8])
def test_few_slots_give_evenly_spaced_results(player, depth):
    player, made = Player(player.model, Loop(4), depth, 8, 1), []
    for _ in range(17):
        player.play()
        made.append(player.results)
    gaps = np.diff(np.flatnonzero(np.diff([0, *made])))
    assert made[-1] == 1 + 2 * depth and gaps.max() - gaps.min() <= 1


def test_bending_is_scaling_the_weights_and_acts_on_the_next_tick(folder, player):
    scaled = Player(load_model(str(folder / "model")), player.loop, 8, 8, 3)
    for each in (player, scaled):
        each.play()
    before = player.latent
    player.change({"bend": 0.5})
    for parameter in (each for layer in scaled.model.branches for each in layer.parameters()):
        parameter.detach().mul_(0.5)
    for _ in range(2):
        player.play(), scaled.play()
    assert player.latent.equal(scaled.latent) and not torch.allclose(player.latent, before, atol=1e-3)


def test_glides_and_their_takeover(player):
    events = [
        Event(at=0.12, over=0.48, strength=0.9, blend=[0, 1], seed=4),
        Event(at=0.36, over=0.24, strength=0.1),
        Event(at=0.72, over=0.12, blend=None),
    ]
    seen = []
    for _, changes in zip(range(8), changes_of(events, player), strict=False):
        player.change(changes)
        seen.append(dict(player.settings))
    assert [each["strength"] for each in seen] == pytest.approx([0.5, 0.5, 0.6, 0.7, 0.4, 0.1, 0.1, 0.1])
    assert seen[3]["blend"][::12] == pytest.approx([0.5, 0.75, 1]) and seen[1]["seed"] == 4
    assert seen[5]["blend"] == [0, 1] and seen[7]["blend"] is None


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('{"events": [{}, {"strenght": 1}]}', r"unknown field `strenght` - at `\$.events\[1\]`"),
        ('{"events": [{"blend": [0, 2]}]}', r"<= 1.0 - at `\$.events\[0\].blend\[1\]`"),
        ('{"events": [{"prompt": "hi"}]}', "Event 1 of the script: The prompt 'hi' is not one"),
        ('{"events": [{}, {"at": 9, "strength": 1}]}', "Event 2 .* strength needs --source"),
        ('{"events": [], "isobatch_script": 2}', "isobatch_script"),
        ('{"events": [', "not a control script"),
    ],
)
def test_bad_scripts(folder, tmp_path, script, message):
    with pytest.raises(SetupError, match=message):
        rendered(folder, tmp_path, script)
    assert not (tmp_path / "out.wav").exists()


def test_bad_files_and_options(folder, tmp_path):
    write_sound(silent := tmp_path / "silent.wav", np.zeros((2, RATE), np.float32), RATE)
    stream = ("stream", folder / "model", "-o", tmp_path / "out.wav")
    for given, message in (
        ((*stream, "--source", silent), "silent from 0 s to 1 s"),
        ((*stream, "--source", folder / "low.wav", "--start", 13), "lasts 12.00 s"),
        ((*stream, "--source", silent, "-o", silent, "--overwrite"), "is an input"),
        ((*stream, "--loop", "nan"), "--loop is nan"),
        ((*stream, "--depth", 0), "--depth is 0"),
        (("stream", tmp_path), "Make a model with"),
        (("train", "stream", silent, "-o", tmp_path), "All the sound in .* is silent"),
        (("train", "stream", folder / "low.wav", "-o", folder / "model"), "other (recordings|settings)"),
    ):
        with pytest.raises(SetupError, match=message):
            audio(*given)


@pytest.fixture
def served(player):
    with Page(player, 0) as page:
        threading.Thread(target=page.serve_forever, args=(0.01,)).start()
        yield page
        page.shutdown()


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ('{"seed": 3}', {}, 200),
        ('{"seed": 3}', {"Origin": "http://example.com"}, 403),
        ('{"seed": 3}', {"Host": "example.com"}, 403),
        ('{"seed": 3, "prompt": "hi"}', {}, 400),
        ('{"seed": -1}', {}, 400),
        ("", {"Content-Length": "9999999999"}, 400),
    ],
)
def test_a_refused_tick_changes_nothing(served, player, body, headers, status):
    connection = http.client.HTTPConnection(*served.server_address)
    connection.request("POST", "/tick", body, headers)
    assert connection.getresponse().status == status
    assert player.settings["seed"] == (3 if status == 200 else 0)
    connection.close()


def test_a_port_in_use_is_refused(served, player):
    with pytest.raises(SetupError, match="Choose another --port"):
        Page(player, served.server_port)


def test_the_page_plays_and_its_controls_arrive(served, player):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.add_init_script(
            """window.heard = [];
            const start = AudioBufferSourceNode.prototype.start;
            AudioBufferSourceNode.prototype.start = function (when) {
              heard.push([when, this.buffer.duration, Math.max(...this.buffer.getChannelData(0))]);
              start.call(this, when);
            };"""
        )

        def after_ticks(count):
            until = page.evaluate("heard.length") + count
            expect(page.locator("#status")).to_contain_text("Tick", timeout=60_000)
            page.wait_for_function("(until) => heard.length >= until", arg=until, timeout=60_000)

        page.goto(served.url)
        page.get_by_role("button", name="Play").click()
        page.get_by_label("Prompt").select_option(label=HIGH)
        page.get_by_label("Strength", exact=True).fill("0.25")
        page.get_by_label("Blend in the middle").fill("0")
        page.get_by_label("Velocity", exact=True).fill("1.5")
        page.get_by_role("checkbox").check()
        after_ticks(3)
        wanted = {"prompt": HIGH, "strength": 0.25, "blend": [1, 0, 1], "velocity": 1.5, "migrate": True}
        assert player.settings.items() >= wanted.items()
        page.get_by_role("button", name="Clear velocity").click()
        after_ticks(3)
        assert player.settings["velocity"] is None
        expect(page.locator("#status")).to_contain_text("real time")
        page.get_by_role("button", name="Stop").click()
        starts, lengths, peaks = np.transpose(page.evaluate("heard"))
        assert lengths == pytest.approx(0.12) and np.diff(starts).min() > 0.1199 and peaks.min() > 1e-3
        page.reload()
        expect(page.get_by_label("Strength", exact=True)).to_have_value("0.25")
        assert not problems and page.locator("img").count() == 0
