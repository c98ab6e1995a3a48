"""Which of a model's arrays the server means, where the two ends name them differently."""

from collections.abc import Collection

from torch import nn

from fedext.core.errors import SettingError

# What DistributedDataParallel, torch.compile, Opacus, and FSDP's and checkpointing's wrappers put into a name.
_WRAPPERS = {"module", "_orig_mod", "_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class Names:
    """The names in a model's state dict, and the others that its arrays go by."""

    def __init__(self, model: nn.Module, own: Collection[str]) -> None:
        self._model, self.own = model, list(own)

    def by_name(self, sent: Collection[str]) -> dict[str, str] | None:
        """Return the own name for each of these, or None unless each has one to itself."""
        known, saved = {name: name for name in self.own}, {}
        if not known.keys() >= set(sent):
            saved = self._saved_by_peft()  # it may save one array under two names
            known = {unwrapped(name): name for name in self.own} | saved | known
        found = {name: known.get(name) or known.get(unwrapped(name), "") for name in sent}
        others = [own for name, own in found.items() if name not in saved]
        return found if "" not in others and len(set(others)) == len(others) else None

    def by_name_or_position(self, sent: Collection[str]) -> dict[str, str]:
        if (found := self.by_name(sent)) is not None:
            return found
        if len(sent) != len(self.own):
            stranger = next((name for name in sent if self.by_name([name]) is None), next(iter(sent)))
            raise SettingError(
                f"The server sent {len(sent)} arrays and the model has {len(self.own)}, none of them for {stranger!r}. "
                "Send arrays of the model's state dict, or of PEFT's, under their names."
            )
        return dict(zip(sent, self.own, strict=True))

    def _saved_by_peft(self) -> dict[str, str]:
        """PEFT leaves the adapter's name out of those that it saves, by rules that differ from method to method."""
        adapted = next((module for module in self._model.modules() if "peft_config" in dir(module)), None)
        if adapted is None:
            return {}
        from peft import get_peft_model_state_dict

        state = self._model.state_dict()
        at = {state[name].data_ptr(): name for name in self.own}
        saved = get_peft_model_state_dict(adapted, save_embedding_layers=False)  # "auto" would ask the model's hub
        return {name: at[tensor.data_ptr()] for name, tensor in saved.items() if tensor.data_ptr() in at}
