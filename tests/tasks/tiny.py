"""Pretrained models of a few thousand weights, with a tokenizer whose tokens can be counted by eye."""

import csv
import json

import pytest
import torch

WORDS = ["the", "a", "cat", "dog", "bird", "sees", "likes", "good", "bad", "day", "walk", "##s", "##ing", ",", "."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
WIDTH, POSITIONS = 16, 24
_BERT = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": WIDTH}
_KINDS = {
    "gpt2": ("CausalLM", {"n_embd": WIDTH, "n_head": 2, "n_layer": 2, "bos_token_id": 2, "eos_token_id": 3}),
    "distilbert": ("MaskedLM", {"dim": WIDTH, "n_heads": 2, "n_layers": 2, "hidden_dim": WIDTH}),
    "albert": ("MaskedLM", {**_BERT, "embedding_size": 8}),
    "bert": ("MaskedLM", _BERT),
    "bert-generation": ("CausalLM", _BERT),  # which reads both ways
}


def save_model(folder, kind, seed=0, **options):
    """Return its name for --model. As with the real ones, GPT-2 has no padding token, and none has a classifier."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    inner = Tokenizer(models.WordPiece({token: number for number, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    special = {"bos_token": "[CLS]", "eos_token": "[SEP]"}
    if kind != "gpt2":
        inner.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep", "mask")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]", **special).save_pretrained(folder)
    head, sizes = _KINDS[kind]
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS, "initializer_range": 0.2, **sizes}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **sizes | options)
        getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    return f"hf:{folder}"


def save_reviews(path, sites=("north", "south", "west")):
    """Each site has 24 rows of unequal length, whose last word tells the mood. Return them."""
    openings = ["", "the cat sees a", "a dog , walking , likes the", "birds"]
    rows = [
        (site, f"{opening} {mood}".strip(), mood, 0.5 + (mood == "good"))
        for site in sites
        for opening in openings * 3
        for mood in ("good", "bad")
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("site", "review", "mood", "stars"), *rows])
    return rows


def save_leaf(path, **by_user):
    """Each user has a pair (x, y)."""
    path.parent.mkdir(exist_ok=True)
    users = {user: {"x": x, "y": y} for user, (x, y) in by_user.items()}
    counts = [len(own["x"]) for own in users.values()]
    path.write_text(json.dumps({"users": list(users), "num_samples": counts, "user_data": users}))
    return path
