"""`isobatch train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from isobatch.cli import options
from isobatch.cli.options import start_torch, within
from isobatch.errors import SetupError, count_of, one_of, plural

if TYPE_CHECKING:
    from isobatch.train.images import Images
    from isobatch.train.trainers import PrivateSettings, WhiteningSettings

train = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train an image classifier, as ONNX.")

NEEDS = ("torch", "PIL", "matplotlib", "onnxscript")
Data = Annotated[
    Path, Argument(metavar="DATA", help="A folder of IDX files, or with a folder for each class.")
]
Output = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="For the model, its curves and a checkpoint.")
]
Epochs = Annotated[int, options.value("N", "Passes over the data.")]
BatchSize = Annotated[int, options.value("N", "The examples in a step.")]
Rate = Annotated[float, options.value("R", "At its peak.")]
Size = Annotated[int | None, options.value("N", "The side of an image. Default: 32, or that in IDX files.")]
Seed = Annotated[int, options.value("N", "For the first weights. It never fixes the noise of privacy.")]
Afresh = Annotated[bool, Option("--overwrite", help="Start again, and not from the checkpoint in DIR.")]


@train.command()
def private(
    data: Data,
    output: Output,
    epochs: Epochs = 5,
    epsilon: Annotated[float | None, options.value("E", "The budget of privacy. Default: 8.")] = None,
    delta: Annotated[float, options.value("D", "Well below 1 over the number of images.")] = 1e-5,
    noise: Annotated[float | None, options.value("SIGMA", "In place of --epsilon.")] = None,
    clipping: Annotated[
        str, options.value("batch|individual", "Of groups' gradients, or each example's.")
    ] = "batch",
    group_size: Annotated[int | None, options.value("N", "For batch clipping. Default: 8.")] = None,
    layerwise: Annotated[
        bool, Option("--layerwise", help="Clip each tensor to a constant of its own.")
    ] = False,
    public: Annotated[
        Path | None, options.value("DIR", "Images that need no protection, for BatchNorm and --layerwise.")
    ] = None,
    classes: Annotated[int | None, options.value("N", "In IDX files. Default: 10.")] = None,
    clip: Annotated[float, options.value("C", "The bound on a gradient's norm.")] = 1,
    batch_size: BatchSize = 1024,
    learning_rate: Rate = 0.1,
    size: Size = None,
    seed: Seed = 0,
    overwrite: Afresh = False,
    as_json: options.Json = False,
) -> None:
    """Train with differential privacy. Run it again to resume."""
    individual = one_of("--clipping", clipping, ("batch", "individual")) == "individual"
    if individual and group_size is not None:
        raise SetupError("--group-size is for --clipping batch.")
    if epsilon is not None and noise is not None:
        raise SetupError("Give --epsilon or --noise, but not both.")
    start_torch("This command", "train", *NEEDS)
    from isobatch.train.images import read_private
    from isobatch.train.trainers import PrivateSettings
    from isobatch.train.training_loop import images_of_format_1

    settings = PrivateSettings(
        *_shared(epochs, batch_size, learning_rate, seed),
        group_size=1
        if individual
        else count_of("group-size", 8 if group_size is None else group_size, 2, batch_size),
        clip=within("clip", clip, 1e-6, 1e6),
        layerwise=layerwise,
        epsilon=within("epsilon", 8 if epsilon is None else epsilon, 1e-3, 1e9) if noise is None else None,
        noise=None if noise is None else within("noise", noise, 1e-4, 1e6),
        delta=within("delta", delta, 1e-30, 0.5),
    )
    size, count = _side(size), None if classes is None else count_of("classes", classes, 2, 256)
    if public and individual and not layerwise:
        raise SetupError("--public is for --clipping batch or --layerwise. This run would not use it.")
    begun = None if overwrite else images_of_format_1(data, size, output, settings)
    if begun and (public or count):
        raise SetupError(
            f"The run in {output} began before --public and --classes. Leave them out to resume it."
        )
    _run(begun or read_private(data, size, output, public, count), settings, output, overwrite, as_json)


@train.command()
def whitening(
    data: Data,
    output: Output,
    epochs: Epochs = 5,
    norm: Annotated[str, options.value("iternorm|batch", "Whiten, or only standardise.")] = "iternorm",
    unit: Annotated[str, options.value("new|shift|old", "old has the norm after the convolution.")] = "new",
    iterations: Annotated[int, options.value("T", "Of Newton's method, in IterNorm.")] = 5,
    width: Annotated[int, options.value("N", "The channels of the first of three stages.")] = 16,
    blocks: Annotated[int, options.value("N", "The residual blocks in a stage.")] = 1,
    batch_size: BatchSize = 128,
    learning_rate: Rate = 0.1,
    size: Size = None,
    seed: Seed = 0,
    overwrite: Afresh = False,
    as_json: options.Json = False,
) -> None:
    """Train a ResNet with batch whitening. Run it again to resume."""
    start_torch("This command", "train", *NEEDS)
    from isobatch.train.images import read_images
    from isobatch.train.trainers import WhiteningSettings
    from isobatch.train.units import FORMS

    settings = WhiteningSettings(
        *_shared(epochs, batch_size, learning_rate, seed),
        norm=one_of("--norm", norm, ("iternorm", "batch")),
        unit=one_of("--unit", unit, FORMS),
        iterations=count_of("iterations", iterations, 1, 100),
        width=count_of("width", width, 1, 256),
        blocks=count_of("blocks", blocks, 1, 32),
    )
    _run(read_images(data, _side(size), output), settings, output, overwrite, as_json)


def _shared(epochs: int, batch_size: int, learning_rate: float, seed: int) -> tuple[int, int, float, int]:
    return (
        count_of("epochs", epochs, 1, 10**6),
        count_of("batch-size", batch_size, 2),
        within("learning-rate", learning_rate, 0, 1000),
        count_of("seed", seed, 0, 2**31),
    )


def _side(size: int | None) -> int | None:
    from isobatch.train.training_loop import LEAST_SIDE

    return None if size is None else count_of("size", size, LEAST_SIDE, 512)


def _run(
    images: "Images",
    settings: "PrivateSettings | WhiteningSettings",
    output: Path,
    overwrite: bool,
    as_json: bool,
) -> None:
    from isobatch.train.training_loop import run

    report = run(images, settings, output, overwrite)
    noise = f" (with noise of {report['accuracy_noise']:.2%})" if "accuracy_noise" in report else ""
    line = f"Accuracy {report['accuracy']:.2%}{noise} on {len(images.test.labels):,} held-out images"
    if "epsilon" in report:
        line += f", at epsilon {report['epsilon']:.3g} and delta {report['delta']:g}"
        exposed = report["unprotected_images"]
        line += f" for all but {plural(exposed, 'unprotected image')}" if exposed else " for every image"
        line += "" if report["meaningful"] else ", which promises NO privacy"
    options.show(report, as_json, [f"{line}.", f"The model is {report['model']}"])
