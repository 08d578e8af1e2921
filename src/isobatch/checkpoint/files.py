"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from isobatch.errors import SetupError, excerpt, first_line

T = TypeVar("T")
Fields = dict[str, Any]

OTHER = "Name another with --model"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "adapter_config.json",
]
# A checkpoint may lack these, and then gives other results. So a cache must be known to be whole.
OPTIONAL_FILES = {
    "generation_config.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
}


class ModelFiles:
    """Fetches the small files at once and the weights on demand, so that a refusal costs no long download."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.commit: str | None = None
        if folder := _folder(name):
            if revision:
                raise SetupError(f"{name} is a folder, and --revision applies only to models on the Hub.")
            self.folder = folder
        else:
            self.folder = download(name, revision, SMALL_FILES, progress=False)
            self.commit = self.folder.name
        if (self.folder / "adapter_config.json").exists():
            raise SetupError(
                f"{name} has an adapter_config.json, and isobatch applies no adapter. "
                "Merge it into the weights with PEFT's merge_and_unload, and save them in a new folder."
            )

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text("utf-8-sig")
        except FileNotFoundError:
            if self.commit and file in OPTIONAL_FILES and not _is_absent(self.name, self.commit, file):
                raise SetupError(
                    f"The cached copy of {self.name} has no {file}, and the Hub was not reached. "
                    f"Run once online, or give the folder {self.folder} if the model has no such file."
                ) from None
            return None
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot read {file} of {self.name}: {error}.") from error

    def json(self, file: str, required: bool = False) -> dict[str, Any]:
        text = self.text(file)
        if text is None and required:
            raise SetupError(f"{self.name} has no {file}.")
        try:
            return {} if text is None else msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.MsgspecError, RecursionError) as error:
            # Python writes Infinity, which is not JSON, and the configs of state-space models have it.
            with contextlib.suppress(ValueError, RecursionError):
                if (
                    file == "config.json"
                    and text
                    and "Infinity" in text
                    and isinstance(fields := json.loads(text), dict)
                ):
                    return fields
            raise SetupError(f"{file} of {self.name} is damaged: {error}.") from error

    def parse(
        self, file: str, schema: type[T], required: bool = False, adapt: Callable[[Fields], Fields] = dict
    ) -> T:
        return convert(self.json(file, required), schema, f"{file} of {self.name}", adapt)

    def weight_files(self) -> list[Path]:
        index = self.parse("model.safetensors.index.json", _Index)
        names = sorted(set(index.weight_map.values())) or ["model.safetensors"]
        for name in names:
            if Path(name).name != name:
                raise SetupError(
                    f"The index of {self.name} names {excerpt(name)}, which is outside its folder."
                )
        if self.commit and not all((self.folder / name).exists() for name in names):
            download(self.name, self.commit, names, progress=True)
        for name in names:
            if not (self.folder / name).exists():
                raise SetupError(f"{self.name} has no {name}. Weights must be in safetensors files.")
        return [self.folder / name for name in names]


def convert(fields: Fields, schema: type[T], place: str, adapt: Callable[[Fields], Fields] = dict) -> T:
    """The fields as `schema`, with a null taken to mean the default."""
    try:
        return msgspec.convert(
            {key: value for key, value in adapt(fields).items() if value is not None}, schema
        )
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"{place} is not supported: {error}.") from error


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def _folder(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            return path
        looks_local = name.startswith((".", "/", "~")) or path.exists()
    except (OSError, ValueError, RuntimeError):
        looks_local = True
    if looks_local:
        raise SetupError(f"The model {excerpt(name, 300)} is not a folder.")
    return None


def _is_absent(name: str, commit: str, file: str) -> bool:
    """Whether the Hub's cache knows that the repository has no such file."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        return all(each.path != file for each in get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return try_to_load_from_cache(name, file, revision=commit) is not None


def download(name: str, revision: str | None, files: list[str], progress: bool, advice: str = OTHER) -> Path:
    # Imported here because it is slow, and a local model does not need it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shown for weights even when standard error is a log, where the Hub's own bar hides."""

        def __init__(self, *args: Any, **options: Any) -> None:
            shown = progress and options.get("unit") == "B" and not options.get("disable")
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": not shown, "mininterval": 0.5})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=Bar))
    except errors.GatedRepoError as error:
        raise SetupError(
            f"{name} is gated. Accept its licence on huggingface.co and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {excerpt(revision)}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(
            f"The model {excerpt(name)} is neither a folder nor on the Hub. {advice}."
        ) from error
    except Exception as error:  # The Hub's client lets the errors of its HTTP library through.
        raise SetupError(
            f"The model {excerpt(name)} is not a folder, and could not be downloaded. "
            f"{advice}, or try again. The Hub's client says: {first_line(error)}"
        ) from error
