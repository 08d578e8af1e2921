"""A table job's specification: the prompt, the kind of answer and the output columns."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from isobatch.errors import SetupError, excerpt
from isobatch.files.json_lines import MAX_DEPTH, deeper_than
from isobatch.files.places import place_of
from isobatch.files.shard import BAD_TEXT, MARK_ERRORS, MAX_LINE, Shard
from isobatch.jobs.inputs.examples import Example, read_examples
from isobatch.jobs.inputs.template import Template
from isobatch.jobs.inputs.wording import Wording, wording_for
from isobatch.jobs.packing.probe import Probe
from isobatch.protocol.bodies import Share, Stop, Use, json_schema_of
from isobatch.protocol.hashing import hash_of

MAX_LABELS = 1024
MAX_PACK = 256
PACKING = ("rounds", "confidence", "early_stop", "guard")
# What a stored job that names none was begun with.
FIRST_CONFIDENCE = 0.8
Label = Annotated[str, Meta(min_length=1, max_length=1024)]
# These shape the output, and no result.
LAYOUT = ("output_column", "expand", "classes")
SAMPLING = ("top_p", "top_k", "n")
WRITING = ("max_tokens", "temperature", "stop", "repetition_penalty", *SAMPLING)
# What each kind of answer has no use for.
UNUSED = {
    "embed": ("examples", "labels", "schema", "system", *WRITING, "classify", "image_detail"),
    "classify": ("examples", "labels", "schema", *WRITING, "image_detail"),
    "labels": ("schema", *WRITING),
    "schema": ("stop",),
}


class TableSpec(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    """The manifest keeps the fields that differ from their defaults, so neither may change."""

    prompt: str
    system: str | None = None
    examples: tuple[Example, ...] = ()
    """The rows themselves, so that the manifest has all that `verify` needs."""
    labels: Annotated[tuple[Label, ...], Meta(max_length=MAX_LABELS)] = ()
    schema: str | None = None
    """As JSON text, since the order of its keys matters."""
    embed: bool = False
    classify: bool = False
    pair: str | None = None
    prompt_name: str | None = None
    image_detail: Literal["auto", "low", "high"] = "auto"
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    top_p: Share = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    stop: Annotated[tuple[Stop, ...], Meta(max_length=16)] = ()
    truncate: bool = False
    thinking: bool = True
    output_column: Label = "output"
    expand: bool = False
    pack: Annotated[int, Meta(ge=1, le=MAX_PACK)] | None = None
    rounds: Annotated[int, Meta(ge=1, le=99)] = 5
    confidence: Annotated[float, Meta(ge=0, le=1)] | Literal["auto"] = FIRST_CONFIDENCE
    early_stop: bool = True
    guard: str | None = None
    """A probe's JSON text, so that the manifest has all that `verify` needs."""
    wording: Wording = Wording()
    classes: tuple[str, ...] = ()
    """A classifier's own labels, once it is loaded."""

    def __post_init__(self) -> None:
        if self.schema is not None and not isinstance(json.loads(self.schema), dict):
            raise ValueError("the schema is not an object")

    @property
    def use(self) -> Use:
        return "embed" if self.embed else "classify" if self.classify else "generate"

    def templates(self) -> list[Template]:
        """The prompt's and any pair's. The last has all the columns."""
        first = Template(self.prompt, constant=self.pair is not None)
        return [first] if self.pair is None else [first, Template(self.pair, first.columns)]

    def parts(self) -> dict[str, Any]:
        """The fields that go into the job's fingerprint."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        fields |= {name: hash_of(fields[name]) for name in ("guard", "examples") if name in fields}
        fields["wording"] = hash_of(self.wording)
        return {name: value for name, value in fields.items() if name not in LAYOUT}

    @property
    def reports_mass(self) -> bool:
        return bool(self.labels) and "label_mass" in self.wording.reports

    @property
    def reports_cuts(self) -> bool:
        return self.truncate and "truncated" in self.wording.reports


OPTIONS = (
    *(name for name in TableSpec.__struct_fields__ if name not in ("wording", "classes")),
    "prompt_file",
)
PARTS = tuple(name for name in TableSpec.__struct_fields__ if name not in LAYOUT)


def table_spec_of(options: Mapping[str, Any]) -> TableSpec | None:
    """From options as a user gives them. None if they ask nothing, as for a Batch file."""
    given = {name: value for name, value in options.items() if value is not None}
    if "prompt_file" in given:
        if "prompt" in given:
            raise SetupError("Give --prompt or --prompt-file, not both.")
        files = given.pop("prompt_file")
        if len(files := files if isinstance(files, list | tuple) else [files]) != 1:
            raise SetupError(
                "Several --prompt-file are for a comparison: `isobatch run`, or isobatch.compare."
            )
        given["prompt"] = read_prompt(files[0])
    if isinstance(given.get("labels"), str):
        given["labels"] = [label.strip() for label in given["labels"].split(",")]
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if "schema" in given:
        given["schema"] = _schema_text(given["schema"])
    if "guard" in given:
        given["guard"] = Probe.of(_read(given["guard"]), str(given["guard"])).text()
    examples = given.pop("examples", None)
    if "pack" in given:
        # In turns after examples, a vote gained nothing that could be measured.
        given = {"confidence": "auto"} | ({} if examples is None else {"rounds": 1}) | given
    try:
        spec = msgspec.convert({"prompt": ""} | given, TableSpec)
        asked = msgspec.json.decode(msgspec.json.encode(spec)).keys() - {"prompt"}
        asked |= {"examples"} if examples is not None else set()
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        raise SetupError(f"{_flag(place.strip('`').partition('[')[0])} is invalid. {problem}.") from error
    except UnicodeError as error:
        raise SetupError("The prompt or one of its options is not valid UTF-8.") from error
    if "prompt" not in given:
        if asked:
            raise SetupError(
                f"{_flag(min(asked))} is for tables, and needs --prompt, such as --prompt '{{text}}'."
            )
        return None
    for kind, unused in UNUSED.items():
        if kind in asked and (extra := asked.intersection(unused)):
            raise SetupError(f"{_flag(kind)} cannot be combined with {_flag(min(extra))}.")
    if spec.pack and not spec.labels:
        raise SetupError("--pack needs --labels, since its rounds vote on a label.")
    if not spec.pack and (extra := asked.intersection(PACKING)):
        raise SetupError(f"{_flag(min(extra))} needs --pack.")
    if not spec.temperature and (extra := asked.intersection(SAMPLING)):
        raise SetupError(f"{_flag(min(extra))} needs a --temperature above 0, since the default is greedy.")
    if spec.expand and spec.n > 1:
        raise SetupError("--expand cannot be combined with --n.")
    if spec.pair is not None and not spec.classify:
        raise SetupError("--pair needs --classify.")
    if spec.prompt_name is not None and spec.use == "generate":
        raise SetupError("--prompt-name needs --embed or --classify.")
    if spec.expand and not spec.schema:
        raise SetupError("--expand needs --schema.")
    if "labels" in given and not len(set(spec.labels)) == len(spec.labels) > 1:
        raise SetupError(f"--labels is {excerpt(given['labels'])}, but needs two or more, all different.")
    if examples is not None:
        shown = read_examples(examples, spec.templates()[0].columns, spec.output_column, spec.labels)
        spec = msgspec.structs.replace(spec, examples=shown)
    said = "\n".join([spec.system or "", *spec.templates()[0].texts])
    return msgspec.structs.replace(spec, wording=wording_for(spec.labels, said))


def read_prompt(file: object) -> str:
    return _read(file).replace("\r\n", "\n").removesuffix("\n")


def _schema_text(schema: object) -> str:
    name = f"The schema {schema}" if isinstance(schema, str | Path) else "The schema"
    try:
        fields = (
            json.loads(_read(schema)) if isinstance(schema, str | os.PathLike) else json_schema_of(schema)
        )
        if not isinstance(fields, dict) or deeper_than(fields, MAX_DEPTH):
            raise SetupError(f"{name} must be a JSON object, nested at most {MAX_DEPTH} deep.")
        # A schema that was copied from a request would otherwise be one that allows anything.
        inner = fields.get("json_schema", fields)
        wrapped = isinstance(inner, dict) and "name" in inner and isinstance(inner.get("schema"), dict)
        return json.dumps(inner["schema"] if wrapped else fields, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"{name} is not valid JSON: {error}.") from error


def _read(location: Any) -> str:
    if not isinstance(location, str | os.PathLike):
        raise SetupError(f"{excerpt(location)} is not the name of a file.")
    shard = Shard(place_of(location))
    with shard.open() as file:
        data = file.read(MAX_LINE + 1)
    text = data.decode(shard.encoding, MARK_ERRORS)
    if len(data) > MAX_LINE or BAD_TEXT in text:
        raise SetupError(f"{shard} must be UTF-8 text of at most {MAX_LINE >> 20} MiB.")
    return text.removeprefix("\ufeff")


def _flag(name: str) -> str:
    return f"--{'no-' * (name in ('thinking', 'early_stop'))}{name.replace('_', '-')}"
