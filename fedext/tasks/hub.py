"""`--model hf:NAME` takes a name on Hugging Face's Hub, or a folder from `save_pretrained` that has the tokenizer too.

It needs `pip install '.[huggingface]'`, in a copy of the repository. The model must be an encoder of text, such as BERT
or ALBERT, or a decoder, such as GPT-2. Its weights must be safetensors, and are held as float32. Code that comes with a
model is never run. With `HF_HUB_OFFLINE=1`, a model that has been downloaded is used without asking the Hub.

These options have other defaults for a pretrained model:

| Option | Default |
|---|---|
| `--optimizer` | `adamw`, without weight decay. It starts afresh in each task |
| `--lr` | 0.001 with LoRA, and 0.00005 without. For `sgd`, 0.05 |
| `--local-steps`, `--batch-size` | 10 steps of 8 examples |
| `--max-seconds`, `--evaluations` | The time of five tasks on the slowest device, with ten evaluations |

A simulated device takes longer for a larger model only with `--step-time counted`, which
[scales the fleet's steps](docs/reference/fleets.md#steps-that-follow-the-model).

Each real device needs the `huggingface` extra and the pretrained model, which `fedext deploy check` downloads. If the
model is a folder, or the device cannot reach the Hub, name its copy in `node.toml` as `model-dir = "FOLDER"`. Each
request carries a digest of the frozen weights, and a device whose own differ refuses the task.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedext.core.errors import SettingError, cause_in
from fedext.tasks.references import import_extra


def library() -> Any:
    return import_extra("transformers", "--model hf:")


def load(kind: str, model: str, **options: Any) -> Any:
    """Call `from_pretrained` of a class of transformers. Code that comes with a model is never run."""
    source = model.removeprefix("hf:")
    if source.startswith(("/", ".", "~")) and not Path(source).is_dir():
        raise SettingError(f"--model {model}: there is no such folder. On a device, name its own as model-dir.")
    loader = getattr(library(), kind)
    try:
        with quietly():
            return loader.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        raise SettingError(
            f"--model {model} could not be loaded: {cause_in(error, 300).rstrip('.')}. It must be a model on the Hub, "
            "or a folder from save_pretrained, with its tokenizer and with its weights as safetensors."
        ) from error


def fills_masks(config: Any) -> bool:
    """Say whether the model reads in both directions, as BERT does, and so must be asked for a word by a mask."""
    return type(config) in library().MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the report of a new head, which is expected here, and every bar but that of a download."""
    logging, bars = library().logging, import_extra("huggingface_hub.utils", "--model hf:")
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if has_bars:
        logging.disable_progress_bar()
        bars.enable_progress_bars()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
