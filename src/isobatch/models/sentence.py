"""What sentence-transformers adds to a checkpoint: pooling, normalisation and a limit on length."""

from typing import Annotated

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError, excerpt

MODULES = ["Transformer", "Pooling", "Normalize"]
POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
Length = Annotated[int, msgspec.Meta(ge=3)]


class SentenceConfig(msgspec.Struct, omit_defaults=True):
    """The defaults are what that library gives a plain checkpoint."""

    pooling: str = "mean"
    normalise: bool = False
    max_tokens: int | None = None
    lower_case: bool = False


class _Module(msgspec.Struct):
    path: str
    type: str


class _Transformer(msgspec.Struct):
    max_seq_length: Length | None = None
    do_lower_case: bool = False


class _Tokenizer(msgspec.Struct):
    model_max_length: Length | float | None = None


def read_sentence_config(files: ModelFiles) -> SentenceConfig:
    listed = files.text("modules.json")
    try:
        modules = msgspec.json.decode(listed or "[]", type=list[_Module])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise SetupError(f"modules.json of {files.name} is damaged: {error}.") from error
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds and (kinds not in (MODULES, MODULES[:2]) or [m.path for m in modules[:2]] != ["", "1_Pooling"]):
        raise SetupError(
            f"{files.name} has the modules {excerpt(kinds, 200)}. Only {', '.join(MODULES)} are supported."
        )
    if files.json("config_sentence_transformers.json").get("default_prompt_name"):
        raise SetupError(f"{files.name} sets default_prompt_name, which is not supported.")
    transformer = files.parse("sentence_bert_config.json", _Transformer)
    longest = transformer.max_seq_length or files.parse("tokenizer_config.json", _Tokenizer).model_max_length
    return SentenceConfig(
        pooling=_pooling(files) if kinds else "mean",
        normalise="Normalize" in kinds,
        max_tokens=longest if isinstance(longest, int) else None,
        lower_case=transformer.do_lower_case,
    )


def _pooling(files: ModelFiles) -> str:
    config = files.json("1_Pooling/config.json", required=True)
    # Older checkpoints have a flag for each mode.
    flagged = [k.removeprefix("pooling_mode_") for k, on in config.items() if "pooling_mode_" in k and on]
    mode = config.get("pooling_mode") or (flagged[0] if len(flagged) == 1 else flagged)
    if not isinstance(mode, str) or mode not in POOLING:
        raise SetupError(
            f"{files.name} has the pooling mode {excerpt(mode)}. Only mean and cls are supported."
        )
    return POOLING[mode]
