"""`isobatch train`, on scikit-learn's digits."""

import gzip
import json
import shutil
import struct
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils._pytree import tree_map_only
from typer.testing import CliRunner

from isobatch.cli import app
from isobatch.errors import IsobatchError, SetupError
from isobatch.train import IterNorm, Unit, results, trainers, training_loop
from isobatch.train import private as private_module
from isobatch.train.images import read_images, read_private

DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images * 15).astype(np.uint8), DIGITS.target.astype(np.uint8)
STORED = Path(__file__).with_name("checkpoint_format_1.pt")


def command(*given):
    return CliRunner().invoke(app, list(map(str, given)), catch_exceptions=False).stdout


def report(*given):
    return json.loads(command(*given, "--json"))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def digits(tmp_path):
    (folder := tmp_path / "digits").mkdir()
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:1500])))
    (folder / "train-labels.idx1-ubyte").write_bytes(idx(LABELS[:1500]))
    (folder / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES[1500:]))
    (folder / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS[1500:]))
    return folder


@pytest.fixture
def pictures(tmp_path):
    for number in range(60):
        (folder := tmp_path / "pictures" / ("even", "<odd>")[LABELS[number] % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(IMAGES[number]).resize((20 + number, 24)).save(
            folder / f"{number}.{('png', 'JPG')[number > 40]}"
        )
    return tmp_path / "pictures"


@pytest.fixture
def no_export(monkeypatch):
    """It takes seconds."""
    monkeypatch.setattr(training_loop, "export", lambda *given: None)


@pytest.mark.parametrize(
    ("given", "least"),
    [
        (("private", "--batch-size", 256, "--epochs", 2), 0.3),
        (("whitening", "--epochs", 2, "--width", 4), 0.6),
    ],
)
def test_the_export_scores_as_reported_and_is_proved_isolated(digits, tmp_path, given, least):
    found = report("train", *given, digits, "-o", tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = session.run(["logits"], {"images": IMAGES[1500:, None].astype(np.float32) / 255})[0]
    error = 0.004 + 6 * found.get("accuracy_noise", 0)
    assert (logits.argmax(1) == LABELS[1500:]).mean() == pytest.approx(found["accuracy"], abs=error)
    assert found["accuracy"] > least and len(found["history"]) == 2
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("0123456789")
    assert given[0] != "private" or (7.999 < found["epsilon"] <= 8 and "train_loss" not in found)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert report("audit", "graph", tmp_path / "model.onnx")["verdict"] == "isolated"
    ElementTree.parse(tmp_path / "curves.svg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("in_use", "verdict"), [(True, "may leak"), (False, "isolated")])
def test_the_audit_catches_batch_statistics_that_are_still_in_use(tmp_path, monkeypatch, in_use, verdict):
    monkeypatch.setattr(results, "fold", lambda model: model.train(in_use))
    results.export(
        Unit(2, 2, norm=lambda width: IterNorm(width, iterations=1)), (2, 4, 4), [], tmp_path / "model.onnx"
    )
    assert report("audit", "graph", tmp_path / "model.onnx", "--no-run")["verdict"] == verdict


def test_a_broken_run_goes_on_to_the_same_model(digits, tmp_path, monkeypatch, no_export):
    given = ("train", "whitening", digits, "--epochs", 2, "--width", 2, "--unit", "shift", "-o")
    whole = report(*given, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(training_loop, "draw_curves", lambda *given: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            command(*given, tmp_path / "broken")
    assert (
        report(*given, tmp_path / "broken")["test_loss"]
        == whole["test_loss"]
        != whole["history"][0]["test_loss"]
    )
    with pytest.raises(SetupError, match=r"other seed\. Use --overwrite"):
        command(*given, tmp_path / "broken", "--seed", 1)
    (tmp_path / "broken" / "checkpoint.pt").write_text("spoilt")
    with pytest.raises(SetupError, match="is damaged"):
        command(*given, tmp_path / "broken")


def test_a_checkpoint_stored_in_format_1_goes_on_with_its_account(digits, tmp_path, no_export):
    """The file must never be regenerated: it stands for what users have on disk."""
    shutil.copy(STORED, tmp_path / "checkpoint.pt")
    given = ("--epochs", 2, "--batch-size", 256, "--group-size", 8, "--clip", 1, "--learning-rate", 0.1)
    for _ in range(2):  # The second time it has been saved in today's format.
        found = report("train", "private", digits, "-o", tmp_path, *given)
        first, second = found["history"]
        assert first == torch.load(STORED)["history"][0] and second["epsilon"] == pytest.approx(8)
        assert found["unprotected_images"] == 150 + 297
    with pytest.raises(SetupError, match="Leave them out to resume"):
        command("train", "private", digits, "-o", tmp_path, *given, "--classes", 10)
    assert (
        report("train", "private", digits, "-o", tmp_path, *given, "--overwrite")["unprotected_images"] == 0
    )


def test_folders_of_pictures_and_what_is_said_of_privacy(pictures, no_export):
    given = ("train", "private", pictures, "-o", pictures / "out", "--epochs", 1, "--overwrite")
    found = report(*given)
    assert (found["classes"], found["unprotected_images"]) == (["<odd>", "even"], 0)
    assert "for every image" in command(*given, "--clipping", "individual")
    shutil.copytree(pictures / "even", (public := pictures / "public") / "even")
    said = command(*given, "--noise", 0.01875, "--layerwise", "--public", public)
    assert f"all but {len(list(public.rglob('*.*')))} unprotected images, which promises NO privacy" in said


@pytest.mark.parametrize("part", ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte"])
@pytest.mark.parametrize("protected", [True, False], ids=["by default", "control"])
def test_nothing_but_noise_tells_of_the_images(digits, tmp_path, no_export, monkeypatch, part, protected):
    """With no learning, and noise that hides its input, any difference is a leak."""
    for module in (trainers, private_module):
        monkeypatch.setattr(module, "with_noise", lambda exact, *_: torch.zeros_like(exact).double())
    saved = []
    for name in ("first", "second"):
        public = () if protected else ("--public", shutil.copytree(digits, tmp_path / f"public-{name}"))
        found = report("train", "private", digits, "-o", tmp_path / name, "--epochs", 1, *public)
        state = torch.load(tmp_path / name / "checkpoint.pt")
        del state["history"][0]["seconds"], found["history"], found["model"]
        saved.append(repr([found, tree_map_only(torch.Tensor, torch.Tensor.tolist, state)]))
        (digits / part).write_bytes(idx(255 - (IMAGES[:1500] if "train" in part else IMAGES[1500:])))
    assert (saved[0] == saved[1]) == protected


def test_the_accuracy_has_the_noise_that_an_epoch_has(digits):
    settings = trainers.PrivateSettings(1, 256, 0.1, 0, 8, 1, False, None, 2, 1e-5)
    trainer = training_loop.trainer_for(read_private(digits, None, None, None, None), settings)
    found = [trainer.facts() for _ in range(200)]
    assert found[0]["accuracy_noise"] == 2 / 297 and "test_loss" not in found[0]
    assert 1.5 < 297 * np.std([each["accuracy"] for each in found]) < 2.5


def test_one_private_picture_changes_nothing_but_itself(pictures):
    def read():
        found = read_private(pictures, 8, None, None, None)
        return found.classes, [sorted(each.images.flatten(1).tolist()) for each in found[:2]]

    (pictures / "rare").mkdir()
    for number, path in enumerate(sorted(pictures.glob("*/*.png"))):  # Names that both classes have.
        path.rename(path.with_name(f"n{sum(1 for _ in path.parent.glob('n*'))}.png" if number else "own.png"))
    before = read()
    assert (len(before[1][0][0]), read_images(pictures, 8).train.images[0].numel()) == (3 * 64, 64)
    for name in ("own.png", "n3.png", "n9.png"):
        next(pictures.glob(f"[!r]*/{name}")).rename(pictures / "rare" / name)
        assert read() == before
    assert read_images(pictures, 8).classes == before[0]


def test_a_private_run_does_not_resume_on_other_public_images(digits, tmp_path, no_export):
    public = shutil.copytree(digits, tmp_path / "public")
    command(*(given := ("train", "private", digits, "-o", tmp_path, "--epochs", 1, "--public", public)))
    (public / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES[:297]))
    for other, said in ((given, "other data"), (given[:-2], "other public images")):
        with pytest.raises(SetupError, match=said):
            command(*other)
    with pytest.raises(SetupError, match="a label of 4 or more"):
        command(*given, "--classes", 4)


def test_pictures_of_every_kind_look_the_same(pictures, tmp_path):
    grey = Image.fromarray(IMAGES[0])
    turned = Image.Exif()
    turned[0x0112] = 6
    (folder := tmp_path / "set" / "Testing" / "even").mkdir(parents=True)
    shutil.move(pictures, tmp_path / "set" / "train")
    grey.save(folder / "plain.bmp")
    grey.convert("RGB").convert("P", palette=Image.Palette.ADAPTIVE).save(folder / "palette.gif")
    grey.rotate(90).save(folder / "turned.png", exif=turned)
    Image.fromarray(IMAGES[0].astype(np.uint16) * 257).save(folder / "deep.png")
    Image.merge("LA", [Image.new("L", (8, 8)), Image.fromarray(255 - IMAGES[0])]).save(folder / "clear.png")
    (folder / "._plain.png").write_text("not one")
    found = read_images(tmp_path / "set", 8, tmp_path / "out").test
    assert found.labels.tolist() == [1] * 5
    torch.testing.assert_close(found.images, torch.tensor(IMAGES[0] / 255).float().expand(5, 1, 8, 8))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t10k-images-idx3-ubyte", idx(IMAGES[:9]), "has 9 images, and t10k-labels-idx1-ubyte 297 labels"),
        ("t10k-images-idx3-ubyte", idx(IMAGES[1500:, :4]), "differ in shape"),
        ("t10k-images-idx3-ubyte", idx(IMAGES)[:-1], "shorter than its header"),
        ("t10k-images-idx3-ubyte", idx(LABELS), "not an IDX file of images"),
        ("t10k-images-idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12, "too much for the memory"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES))[:999], "Cannot read"),
        ("train-labels.idx1-ubyte", idx(0 * LABELS[:1500]), "two classes"),
        ("train-labels.idx1-ubyte", None, "none with the train labels"),
    ],
    ids=range(8),
)
def test_bad_idx_files(digits, name, content, message):
    (digits / name).write_bytes(content) if content else (digits / name).unlink()
    with pytest.raises(SetupError, match=message):
        command("train", "whitening", digits, "-o", digits / "out")


def test_a_run_that_diverges_says_so(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "WEIGHT_DECAY", 1e30)
    with pytest.raises(IsobatchError, match="diverged in epoch 1"):
        command("train", "whitening", pictures, "-o", tmp_path / "out", "--size", 8, "--width", 2)


def test_bad_pictures_and_options(pictures, tmp_path):
    private, whitening = (
        ("train", kind, pictures, "-o", tmp_path / "out") for kind in ("private", "whitening")
    )
    for given, message in (
        ((*private, "--epsilon", 0), "--epsilon is 0"),
        ((*private, "--epsilon", 1, "--noise", 1), "not both"),
        ((*private, "--clipping", "none"), "one of batch, individual"),
        ((*private, "--layerwise"), "Give --public DIR"),
        ((*private, "--public", tmp_path), "holds the private images too"),
        ((*private, "--classes", 5), "is for IDX files"),
        ((*whitening, "--size", 4), "--size is 4"),
        (("train", "private", pictures / "even", "-o", tmp_path), "in no class's folder"),
    ):
        with pytest.raises(IsobatchError, match=message):
            command(*given)
    Image.new("F", (8, 8)).save(pictures / "even" / "00.tif")
    with pytest.raises(SetupError, match="32-bit pixels"):
        command(*private)
    (pictures / "even" / "0.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(SetupError, match=r"0\.png is damaged"):
        command(*private)
