"""A LoRA task in fedext's client and in a stock ClientApp: python -m benchmarks.finetune

Each contender answers the same training requests in a process of its own, which holds nothing of the server. The first
task is what a SuperNode pays every time, apart from imports, and the later ones are what a simulation pays. Linux only.
"""

import argparse
import csv
import multiprocessing
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
import transformers
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, Metadata, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

SAMPLE = Path(__file__).parents[1] / "examples" / "tickets.csv"
# Each with its label, if any, and the layers that get adapters.
MODELS = {
    "distilbert/distilbert-base-uncased": ("team", ("q_lin", "v_lin")),
    "distilbert/distilgpt2": (None, ("c_attn",)),
}
CONFIG: dict[str, Any] = {"local-steps": 10, "batch-size": 8, "lr": 1e-3}
RANK = 8

Contender = tuple[ClientApp, Callable[[], ArrayRecord]]


def stock(name: str, keeps_model: bool) -> Contender:
    """Users load the model in the handler. A careful one keeps it between tasks."""
    hf: Any = transformers
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    tokenizer, (label, layers) = hf.AutoTokenizer.from_pretrained(name), MODELS[name]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with SAMPLE.open(newline="") as file:
        rows = list(csv.DictReader(file))
    teams = sorted({row["team"] for row in rows})
    if label:
        examples = [{**tokenizer(row["message"]), "label": teams.index(row[label])} for row in rows]
        collate = hf.DataCollatorWithPadding(tokenizer)
    else:
        examples = [tokenizer(row["message"]) for row in rows]
        collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def load() -> Any:
        if label:
            base = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(teams))
        else:
            base = hf.AutoModelForCausalLM.from_pretrained(name)
        task = "SEQ_CLS" if label else "CAUSAL_LM"
        lora = peft.LoraConfig(
            task_type=task, r=RANK, target_modules=list(layers), lora_alpha=2 * RANK, fan_in_fan_out=not label
        )
        return peft.get_peft_model(base, lora)

    def adapters(model: Any) -> ArrayRecord:
        return ArrayRecord(peft.get_peft_model_state_dict(model, save_embedding_layers=False))

    app, get_model = ClientApp(), cache(load) if keeps_model else load

    @app.train()
    def train(message: Message, context: Context) -> Message:
        request: Any = message.content
        model, config = get_model().train(), request["config"]
        peft.set_peft_model_state_dict(model, request["arrays"].to_torch_state_dict())
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], config["lr"], weight_decay=0)
        loader = DataLoader[Any](examples, config["batch-size"], shuffle=True, collate_fn=collate)  # type: ignore[arg-type]
        for batch in islice(loader, config["local-steps"]):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": len(examples)})
        return Message(RecordDict({"arrays": adapters(model), "metrics": metrics}), reply_to=message)

    return app, lambda: adapters(load())


def ours(name: str) -> Contender:
    """The client of `fedext run --model hf:NAME --lora-rank 8`."""
    from fedext.experiment.options.spec import Spec
    from fedext.experiment.setup.inputs import load_data
    from fedext.experiment.setup.recipe import Recipe

    label, layers = MODELS[name]
    spec = Spec(
        dataset=str(SAMPLE), text_column="message", label=label, model=f"hf:{name}", lora_rank=RANK, lora_targets=layers
    )
    recipe = Recipe.of(spec, data := load_data(spec))
    client = recipe.judge(recipe.client_app([data.train], [], "cpu"), "cpu")
    return client, client.initial_arrays


CONTENDERS: dict[str, Callable[[str], Contender]] = {
    "fedext": ours,
    "stock": lambda name: stock(name, keeps_model=False),
    "stock, model kept": lambda name: stock(name, keeps_model=True),
}


def request_of(contender: str, name: str) -> RecordDict:
    arrays = CONTENDERS[contender](name)[1]()
    config = ConfigRecord({**CONFIG, **getattr(arrays, "config", {})})
    return RecordDict({"arrays": ArrayRecord(dict(arrays)), "config": config})


def megabytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def measure(contender: str, name: str, request: RecordDict, tasks: int) -> list[float]:
    """Return the seconds of the first task and of a later one, and the megabytes at both peaks, down and up."""
    app, context = CONTENDERS[contender](name)[0], Context(1, 1, {"partition-id": 0}, RecordDict(), {})
    seconds, allocated = [], [0.0]

    def watch() -> None:
        """Weights are mapped from their file, and the kernel keeps no peak that leaves such pages out."""
        while True:
            allocated[0] = max(allocated[0], megabytes("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    for task in range(tasks):
        torch.manual_seed(task)
        metadata = Metadata(1, f"{task}", 0, 1, "", "", time.time(), 3600, "train")
        message = Message(request, metadata=metadata)  # type: ignore[call-overload]
        start = time.perf_counter()
        reply = app(message, context).content
        seconds.append(time.perf_counter() - start)
    sizes = [sum(record.count_bytes() for record in content.values()) / 1e6 for content in (request, reply)]
    return [seconds[0], median(seconds[1:]), megabytes("VmHWM"), allocated[0], *sizes]


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--tasks", type=int, default=6, help="in each process; at least 2")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each contender, which take turns")
    options = parser.parse_args()
    print("| Model | Client | First task, s | Later task, s | Peak, MB | Without mapped files | Down, MB | Up, MB |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.model or MODELS:
        requests = {contender: request_of(contender, name) for contender in CONTENDERS}
        runs = [
            [
                in_a_new_process(measure, contender, name, request, options.tasks)
                for contender, request in requests.items()
            ]
            for _ in range(options.repeats)
        ]
        for contender, own in zip(CONTENDERS, zip(*runs, strict=True), strict=True):
            first, later, peak, allocated, down, up = map(median, zip(*own, strict=True))
            cells = f"{first:.2f} | {later:.2f} | {peak:.0f} | {allocated:.0f} | {down:.3f} | {up:.3f}"
            print(f"| {name.rpartition('/')[2]} | {contender} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
