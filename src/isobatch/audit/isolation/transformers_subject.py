"""A model as transformers runs it, watched through hooks. No code from the checkpoint is run."""

from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from isobatch.audit.isolation.subject import Prompts, Watcher
from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError, first_line
from isobatch.loading.options import EngineOptions
from isobatch.machine import usable_cores


class TransformersSubject:
    exact = False

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        if options.precision not in ("auto", "f32", "bf16"):
            raise SetupError("With --engine transformers, --precision must be f32 or bf16.")
        self.precision = "bf16" if options.precision == "bf16" else "f32"
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        self.rounding = float(torch.finfo(dtype).eps)
        torch.set_num_threads(options.threads or usable_cores())
        transformers.logging.disable_progress_bar()
        encoder = any(name.endswith("Model") and "LMHead" not in name for name in _architectures(files))
        loader = transformers.AutoModel if encoder else transformers.AutoModelForCausalLM
        files.weight_files()
        try:
            self.model, loading = loader.from_pretrained(
                files.folder,
                dtype=dtype,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        except Exception as error:  # It raises many kinds.
            raise SetupError(f"transformers cannot load {files.name}: {first_line(error)}") from error
        # It would go on with random weights in their place.
        if missing := [name for name in loading["missing_keys"] if not name.startswith("pooler.")]:
            raise SetupError(f"{files.name} lacks the tensor {min(missing)}.")
        config = self.model.config.get_text_config()
        self.vocab: int = config.vocab_size
        self.layers: int = getattr(config, "num_hidden_layers", 0)
        lists = (m for m in self.model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
        self.blocks: Any = next((blocks for blocks in lists if len(blocks) == self.layers), None)
        if not self.blocks:
            raise SetupError(f"Cannot find the list of layers in transformers' model of {files.name}.")

    def run(self, prompts: Prompts, watch: Watcher, whole: bool = False) -> None:
        rows = np.arange(sum(map(len, prompts)))

        def show(layer: int, x: Any) -> Any:
            flat = x.float().reshape(len(rows), -1).clone()
            watch(layer, rows, flat.numpy())
            return flat.reshape(x.shape).to(x.dtype)

        def before(_: Any, args: Any, named: Any) -> Any:
            if args:
                return (show(-1, args[0]), *args[1:]), named
            return args, named | {"hidden_states": show(-1, named["hidden_states"])}

        def after(layer: int, _: Any, args: Any, output: Any) -> Any:
            return (show(layer, output[0]), *output[1:]) if isinstance(output, tuple) else show(layer, output)

        hooks = [self.blocks[0].register_forward_pre_hook(before, with_kwargs=True)]
        hooks += [block.register_forward_hook(partial(after, i)) for i, block in enumerate(self.blocks)]
        try:
            with torch.no_grad():
                output = self.model(input_ids=torch.tensor(prompts), use_cache=False)
                if "logits" in output:
                    show(self.layers, output.logits)
        except (ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
            raise SetupError(
                f"transformers cannot run the model on {len(prompts[0]):,} tokens: {first_line(error)}"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()


def _architectures(files: ModelFiles) -> list[str]:
    listed = files.json("config.json", required=True).get("architectures")
    return list(map(str, listed)) if isinstance(listed, list) else []
