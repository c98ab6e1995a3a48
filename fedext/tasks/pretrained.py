"""LoRA (Hu et al., arXiv 2106.09685) trains a small adapter of two matrices beside each of some layers.

With `--lora-rank R`, the pretrained weights are frozen and never travel. A message holds the adapters and, where there
is a label, the new head that predicts it. Without `--lora-rank`, all weights train and travel.

`--lora-target` names the layers to adapt, by the end of their names. The default is the layers that the PEFT library
lists for the kind of model, such as GPT-2's `c_attn`. For a kind that it does not list, such as DistilBERT or ALBERT,
it is all linear layers but the head's. `--lora-alpha` is twice the rank by default. The server averages each of an
adapter's two matrices by itself, which is not the same as averaging their products.

A simulation holds the frozen weights once in each process, whatever the number of nodes, seeds and strategies. It opens
them once more, briefly, to draw the adapters of a seed other than 0, and to save a result.
"""

import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedext.core.errors import SettingError
from fedext.tasks import hub
from fedext.tasks.references import import_extra
from fedext.tasks.tokens import open_tokenizer


@dataclass(frozen=True)
class Pretrained:
    """Builds the model when called. Without `labels` it predicts words, and without a `rank` all its weights train.

    `padding` is the token that fills a batch.
    """

    model: str
    labels: int | None
    padding: int
    rank: int | None = None
    alpha: float | None = None
    targets: tuple[str, ...] = ()
    _saved_at: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Clients with equal builders share a base, which must not outlive its files, as it could in a notebook.
        files = Path(self.model.removeprefix("hf:")).glob("*.safetensors")
        vars(self)["_saved_at"] = max((file.stat().st_mtime_ns for file in files if file.exists()), default=0)

    def __call__(self) -> nn.Module:
        peft = import_extra("peft", "--lora-rank") if self.rank else None
        model, heads = self._base()
        built: nn.Module = self._adapted(peft, model, heads) if peft else model
        return built

    @property
    def folder_name(self) -> str:
        return "adapter" if self.rank else "model"

    def with_weights(self, trained: Mapping[str, torch.Tensor]) -> nn.Module:
        """Return a model of its own, for evaluation, with these weights in the place of the trainable ones."""
        with torch.random.fork_rng(devices=[]):
            model = self()
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        lacking = [name for name, own in model.named_parameters() if own.requires_grad and name not in trained]
        for name in (*lacking, *(name for name, tensor in trained.items() if shapes.get(name) != tensor.shape)):
            raise SettingError(f"{self.model} is not the model that was trained: {name} differs. Put that one back.")
        model.load_state_dict(trained, strict=False)
        return model.eval()

    def save(self, trained: Mapping[str, torch.Tensor], folder: Path) -> None:
        """When a run ends, its folder gains a folder `adapter`, as PEFT saves one, with the tokenizer.

        Without LoRA that folder is `model`, for the `from_pretrained` of transformers. For a run that was stopped,
        [`fedext export`](docs/reference/predictions.md#exporting) writes the same.
        docs/how-to/fine-tune.md opens a classifier.

        PEFT does not store the number of labels, which is 1 for a quantity. The classes are in sorted order, and are
        listed in `encoding.json`, beside the report. To give a GPT-2 classifier batches, also pass the tokenizer's
        `pad_token_id`. A model of next words opens with `AutoPeftModelForCausalLM` if it is a decoder, and with
        `AutoPeftModel` if it is an encoder.
        """
        model: Any = self.with_weights(trained)
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch, hub.quietly():
            # Left to itself, peft would ask the Hub whether the embeddings have grown.
            model.save_pretrained(scratch, **({"save_embedding_layers": False} if self.rank else {}))
            open_tokenizer(self.model).save_pretrained(scratch)
            for file in Path(scratch).iterdir():
                if file.name != "README.md":  # a model card of blanks
                    file.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone
                    file.replace(folder / file.name)

    def _base(self) -> tuple[Any, list[str]]:
        """Return it with the names of its modules that are new."""
        config = hub.load("AutoConfig", self.model)
        config.pad_token_id, config.use_cache = self.padding, False
        if self.labels:
            config.num_labels, config.problem_type, kind = self.labels, None, "SequenceClassification"
        else:
            kind = "MaskedLM" if hub.fills_masks(config) else "CausalLM"
        options = {"use_safetensors": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
        if hasattr(hub.library().PreTrainedModel, "use_kernels"):  # on a GPU it would fetch code from the Hub to run
            options["use_kernels"] = False
        model, report = hub.load(f"AutoModelFor{kind}", self.model, config=config, **options)
        resized = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
        heads, inner = set(), f"{model.base_model_prefix}."
        for key in sorted([*report["missing_keys"], *resized]):
            heads.add(head := key.removeprefix(inner).partition(".")[0])
            if not self.labels or (key.startswith(inner) and head != "pooler"):
                remedy = "Choose another model." if self.labels else "Choose a language model, or add a --label."
                raise SettingError(f"--model {self.model} has no pretrained weights for {key}. {remedy}")
        model = model.float()
        if kind == "CausalLM":
            self._refuse_foresight(model)
        return model, sorted(heads)

    @torch.no_grad()
    def _refuse_foresight(self, model: Any) -> None:
        """Some models with a causal head, such as XLNet, attend to later tokens all the same."""
        one, other = (model(input_ids=torch.tensor([[1, last]])).logits[0, 0] for last in (2, 3))
        if not torch.allclose(one, other, rtol=1e-4, atol=1e-5):
            raise SettingError(f"--model {self.model} sees the words that it is to predict. Choose another model.")

    def _adapted(self, peft: Any, model: Any, heads: list[str]) -> Any:
        assert self.rank
        names = [name for name, _ in model.named_modules()]
        for target in (one for one in self.targets if not any(f".{name}".endswith(f".{one}") for name in names)):
            layers = (name for name, own in model.named_modules() if type(own).__name__ in ("Linear", "Conv1D"))
            choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise SettingError(f"--lora-target {target} is no layer of {self.model}. Choose from {choices}.")
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type, "all-linear")
        config = peft.LoraConfig(
            task_type="SEQ_CLS" if self.labels else None if hub.fills_masks(model.config) else "CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha or 2 * self.rank,
            target_modules=list(self.targets) or usual,
            modules_to_save=heads or None,
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
                adapted = peft.get_peft_model(model, config)
        except ValueError:
            raise SettingError(
                f"LoRA cannot adapt these layers of {self.model}. Name others with --lora-target."
            ) from None
        # peft keeps a new head's random start, frozen and unused. Other machines would draw other numbers for it.
        for name, parameter in adapted.named_parameters():
            if ".original_module." in name and not set(heads).isdisjoint(name.split(".")):
                nn.init.zeros_(parameter)
        return adapted
