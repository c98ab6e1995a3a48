"""Opens the parts of a pretrained model, which `--model hf:NAME` names on Hugging Face's Hub or as a folder."""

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
