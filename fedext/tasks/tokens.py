"""A pretrained model predicts a text's label if the data has one, and otherwise each next word.

| Data | Options | Owners |
|---|---|---|
| A table with a label | `--dataset FILE.csv --text-column COLUMN --label COLUMN` | By `--client-column` |
| A table without one | `--dataset FILE.csv --text-column COLUMN` | By `--client-column` |
| [LEAF's JSON](docs/reference/data.md#leaf) | `--dataset leaf --data-dir FOLDER` | Its users |
| `.txt` files with a text on each line | `--dataset text --data-dir FOLDER` | The files |

A table's label may be a class or a quantity, [as in any table](docs/reference/tables.md#columns). Its other columns are
not read, and a row without text is refused.

A text with a label is cut at `--max-tokens`, with a warning. The default is 128, or the most that the model takes if
that is less. A batch is as long as its longest text. The padding of the others is masked in attention, in the loss and
in the scores.
"""

import json
import unicodedata
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from fedext.core.errors import SettingError
from fedext.tasks import hub
from fedext.tasks.data import Data, Indices, refuse_too_large
from fedext.tasks.encoding import classes_of
from fedext.wire.flower import log

_USUAL_TOKENS = 128
_EMPTY, _IGNORED = -1, -100  # what fills up a row of tokens, and a row of targets
_TEXTS_AT_ONCE, _BATCH, _LONGEST_WORD = 1024, 32, 16


def open_tokenizer(model: str) -> Any:
    tokenizer = hub.load("AutoTokenizer", model)
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:  # what transformers makes of a folder without one
        raise SettingError(f"--model {model} has no tokenizer. Save it there too, with save_pretrained.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = tokenizer.truncation_side = "right"
    return tokenizer


def collate(examples: list[Any], padding: int) -> tuple[dict[str, Tensor], Tensor]:
    """Cut a batch down to its longest text, and mask the padding of the others."""
    tokens, targets = default_collate(examples)
    inputs = _masked(tokens, padding)
    is_for_words = targets.ndim == 2 and not targets.is_floating_point()
    return inputs, targets[:, : inputs["input_ids"].shape[1]].long() if is_for_words else targets


def _masked(tokens: Tensor, padding: int) -> dict[str, Tensor]:
    tokens = tokens[:, : int((tokens != _EMPTY).sum(1).max())].long()
    return {"input_ids": tokens.where(tokens != _EMPTY, padding), "attention_mask": (tokens != _EMPTY).long()}


def _plain(text: str) -> str:
    """Make alike what looks alike. JSON can also hold half a surrogate pair, which no tokenizer takes."""
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode()).replace("\xa0", " ").strip()


class Tokenizer:
    """A model's own tokenizer, and the way in which that model is asked for a label or for the next word."""

    def __init__(self, model: str, max_tokens: int | None = None) -> None:
        self.model, config = model, hub.load("AutoConfig", model)
        if getattr(config, "is_encoder_decoder", False) or not hasattr(config, "vocab_size"):
            raise SettingError(
                f"--model {model} must be an encoder of text, such as BERT, or a decoder, such as GPT-2."
            )
        self._inner = inner = open_tokenizer(model)
        self._vocabulary, self._padding = config.vocab_size, inner.pad_token_id
        if len(inner) > self._vocabulary or self._padding is None:
            raise SettingError(f"The tokenizer of {model} has no padding, or more tokens than the model. Save its own.")
        positions = getattr(config, "max_position_embeddings", None) or 0
        most = min(inner.model_max_length, positions) if positions > 0 else inner.model_max_length
        self._length = max_tokens or min(most, _USUAL_TOKENS)
        if self._length > most:
            raise SettingError(f"--max-tokens is {max_tokens}, and {model} takes at most {most}.")
        # What stands before and after the tokens from which the next is predicted.
        self._mask = inner.mask_token_id if hub.fills_masks(config) else None
        if self._mask is None:
            self._before, self._after = [self._padding if inner.bos_token_id is None else inner.bos_token_id], []
        else:
            frame = inner(inner.mask_token)["input_ids"]
            self._before, self._after = frame[: frame.index(self._mask)], frame[frame.index(self._mask) :]
        self._lacks_mask = hub.fills_masks(config) and self._mask is None

    @classmethod
    def of(cls, model: str, encoding: Mapping[str, Any]) -> Self:
        """Return the one that made a data set with this encoding."""
        tokenizer = cls(model, encoding["text"]["max_tokens"])
        if tokenizer._describe()["vocabulary"] != encoding["text"]["vocabulary"]:
            raise SettingError(f"{model} has another vocabulary here than where the run began. Use the same model.")
        return tokenizer

    def data(
        self,
        texts: Sequence[Sequence[str]],
        labels: Sequence[Tensor] | None,
        owners: Sequence[Indices] | None,
        encoding: Mapping[str, Any],
    ) -> Data:
        """Of each pair, the first is for training. `encoding` has the `label`, and the names of the `clients`."""
        sets, sources = [], []
        for part, own in enumerate(texts):
            if labels is None:
                examples, rows = self._for_words(own)
            else:
                examples, rows = TensorDataset(self._for_label(own), labels[part]), np.arange(len(own))
            sets.append(examples)
            sources.append(None if owners is None else owners[part][rows])
        encoding = {**encoding, "text": {**encoding.get("text", {}), **self._describe()}}
        if sources[0] is not None and "clients" in encoding:
            encoding["clients"] = [encoding["clients"][owner] for owner in np.unique(sources[0])]
        if labels is not None:
            classes = classes_of(encoding["label"])
            return Data(sets[0], sets[1], classes, sources[0], sources[1], encoding)
        tokens, words = int((sets[1].tensors[1] != _IGNORED).sum()), sum(len(text.split()) for text in texts[1])
        if not (len(sets[0]) and tokens):
            raise SettingError("The texts for training or for testing have no words. Check the data.")
        return Data(
            sets[0], sets[1], self._vocabulary, sources[0], sources[1], encoding, tokens_per_word=tokens / words
        )

    @torch.no_grad()
    def scores(self, model: nn.Module, texts: Sequence[str]) -> Tensor:
        """Return a model's logits for the label of each text."""
        return torch.cat(
            [model(**_masked(rows, self._padding)).logits for rows in self._for_label(texts).split(_BATCH)]
        )

    @torch.no_grad()
    def next_word(self, model: nn.Module, text: str) -> tuple[str, float]:
        """Take the likeliest token until a second word begins. Return the first, and the probability of its tokens."""
        tokens, word, probability = next(self._tokens([text])), "", 1.0
        start = len(self._inner.decode(tokens, clean_up_tokenization_spaces=False))
        for _ in range(_LONGEST_WORD):
            row = self._asking(tokens)
            logits = model(**_masked(torch.tensor([row]), self._padding)).logits[0, len(row) - (len(self._after) or 1)]
            chances = logits.softmax(0)[: len(self._inner)]
            chances[self._inner.all_special_ids] = 0
            tokens.append(int(chances.argmax()))
            longer = self._inner.decode(tokens, clean_up_tokenization_spaces=False)[start:].lstrip()
            if any(map(str.isspace, longer)):
                break
            word, probability = longer, probability * float(chances.max())
        return word, probability

    def _describe(self) -> dict[str, int]:
        vocabulary = zlib.crc32(json.dumps(self._inner.get_vocab(), sort_keys=True).encode())
        return {"max_tokens": self._length, "padding": self._padding, "vocabulary": vocabulary}

    def _tokens(self, texts: Sequence[str], **options: Any) -> Iterator[list[int]]:
        """What looks like a special token in a user's text stays text."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False} | options
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            plain = [*map(_plain, texts[start : start + _TEXTS_AT_ONCE])]
            yield from self._inner(plain, **options)["input_ids"]

    def _for_label(self, texts: Sequence[str]) -> Tensor:
        rows = self._filled(len(texts), _EMPTY)
        rows[:, 0] = self._padding  # for a text without tokens, since attention needs one
        cut = self._tokens(texts, add_special_tokens=True, truncation=True, max_length=self._length)
        for row, tokens in zip(rows, cut, strict=True):
            row[: len(tokens)] = tokens
        if full := int((rows[:, -1] != _EMPTY).sum()):
            log.warning("%d of %d texts fill --max-tokens %d, and end there.", full, len(texts), self._length)
        return torch.from_numpy(rows)

    def _for_words(self, texts: Sequence[str]) -> tuple[TensorDataset, Indices]:
        """Each token of a text is predicted once, from tokens before it in that text.

        A decoder predicts at every position, in windows of `--max-tokens` that do not overlap. One that turns out to
        see later tokens is refused.

        An encoder sees in both directions, so it gets one example for each token: the text so far, a mask, and nothing
        after it. An epoch therefore costs it many times what it costs a decoder. It has not been pretrained on
        unfinished sentences, so its perplexity starts very high. TimelyFL's paper (arXiv 2304.06947) has ALBERT predict
        Reddit's next words, but this way of asking it is ours, so the figures are not comparable with the paper's.

        The default metric is `word-perplexity`, which only the server reports:

            word-perplexity = exp(S / W)

        S sums the negative log-probabilities of the test set's tokens, and W counts its words between spaces. Unlike
        `perplexity`, which is for each token, it does not depend on how finely a tokenizer cuts. A tokenizer that drops
        case, or reads rare characters as unknown, still has the easier task.
        """
        if self._lacks_mask:
            raise SettingError(f"The tokenizer of {self.model} has no mask token. Choose another model.")
        step, tokens = self._length if self._mask is None else 1, list(self._tokens(texts))
        counts = [-(-len(own) // step) for own in tokens]
        inputs, targets = self._filled(sum(counts), _EMPTY), self._filled(sum(counts), _IGNORED)
        starts = ((own, start) for own in tokens for start in range(0, len(own), step))
        for given, wanted, (own, start) in zip(inputs, targets, starts, strict=True):
            if self._mask is None:  # each position predicts the next
                window = own[start : start + step]
                given[: len(window)] = [own[start - 1] if start else self._before[0], *window[:-1]]
                wanted[: len(window)] = window
            else:  # the model would see whatever followed the mask, so nothing does
                row = self._asking(own[max(0, start - self._length) : start])
                given[: len(row)], wanted[len(row) - len(self._after)] = row, own[start]
        examples = TensorDataset(torch.from_numpy(inputs), torch.from_numpy(targets))
        return examples, np.repeat(np.arange(len(texts)), counts)  # the text that each is from

    def _asking(self, tokens: list[int]) -> list[int]:
        """Return the input that asks for the token after these, with as many of them as fit."""
        room = self._length - len(self._before) - len(self._after)
        return [*self._before, *tokens[max(0, len(tokens) - room) :], *self._after]

    def _filled(self, rows: int, value: int) -> Indices:
        refuse_too_large(2 * rows * self._length, f"The text, at --max-tokens {self._length},")
        return np.full((rows, self._length), value, np.int32)
