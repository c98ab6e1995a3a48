"""A `NumPyClient` works under fedext's strategies as it is, and may share a run with Message API clients.

Its messages have another layout: arrays go by position, and settings are scalars. fedext translates each message, so a
list in the config reaches `fit` as JSON text. Such a client can upload arrays beside the model, but not receive any,
which rules out SCAFFOLD.

Outside `simulate`, the server cannot know a node's layout in advance. So each such node logs one `KeyError:
'fitins.parameters'`, from which the server learns it and sends the task again. That counts as no failure.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedext.core import keys
from fedext.wire import about, flower, records

FIT_METRICS, FIT_EXAMPLES = "fitres.metrics", "fitres.num_examples"
_PREFIXES = {MessageType.TRAIN: "fit", MessageType.EVALUATE: "evaluate"}
_NO_ARRAYS = "_empty"


def is_translatable(request: Message) -> bool:
    arrays = records.array_records(request.content)
    prefix = _PREFIXES.get(request.metadata.message_type)
    return prefix is not None and len(arrays) == 1 and f"{prefix}ins.parameters" not in arrays


def is_from_numpy_client(reply: Message) -> bool:
    """Say whether the client failed because it looked for the other layout."""
    reason = (reply.has_error() and reply.error.reason) or ""
    return any(f"'{prefix}ins.parameters'" in reason for prefix in _PREFIXES.values())


def asks_for_translation(reply: Message, request: Message) -> bool:
    return is_from_numpy_client(reply) and is_translatable(request)


def translate_request(request: Message) -> Message:
    (arrays,) = records.array_records(request.content).values()
    config = records.config_of(request.content)
    for key, declared in keys.DECLARED.items():
        if declared.withholds == "listed" and (listed := config.get(key)):
            config[key] = [position for position, name in enumerate(arrays) if name in listed]
    prefix = _PREFIXES[request.metadata.message_type]
    content: dict[str, Any] = {
        f"{prefix}ins.parameters": ArrayRecord(
            {str(position): array for position, array in enumerate(arrays.values())}
        ),
        f"{prefix}ins.config": ConfigRecord(
            {k: json.dumps(v) if isinstance(v, list) else v for k, v in config.items()}
        ),
    }
    return flower.copy_message(request, RecordDict(content))


def translate_reply(reply: Message, request: Message) -> Message:
    """Put a reply into the layout of `request`, the untranslated one."""
    prefix = _PREFIXES[request.metadata.message_type]
    if reply.has_error() or f"{prefix}res.status" not in reply.content:
        return reply
    parts: Mapping[str, Any] = {name.removeprefix(f"{prefix}res."): record for name, record in reply.content.items()}
    if parts["status"]["code"]:
        return flower.error_reply(request, flower.CLIENT_RAISED, parts["status"]["message"])
    numbers = numbers_in(parts["metrics"]) | records.take_transfers(reply)
    metrics = {**numbers, **parts.get("loss", {}), keys.NUM_EXAMPLES: parts["num_examples"]["num_examples"]}
    content = RecordDict({"metrics": MetricRecord(metrics)})
    if others := {key: value for key, value in parts["metrics"].items() if key not in numbers}:
        content["config"] = ConfigRecord(others)
    if about.RECORD in parts:
        content[about.RECORD] = parts[about.RECORD]
    if "parameters" in parts:
        content[records.model_of(request)[0]] = _named(parts["parameters"], request)
    return flower.copy_message(reply, content)


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Keep what a MetricRecord can hold."""
    plain = {key: value.item() if hasattr(value, "item") else value for key, value in metrics.items()}
    return {key: value for key, value in plain.items() if type(value) in (int, float)}


def _named(numbered: ArrayRecord, request: Message) -> ArrayRecord:
    """Give arrays their names back. If their number is wrong they keep their positions, and the reply is rejected."""
    (sent,) = records.array_records(request.content).values()
    config, returned = records.config_of(request.content), [a for name, a in numbered.items() if name != _NO_ARRAYS]
    names, model = keys.uploaded(config, sent), records.decode(sent)
    names += keys.collected(config, {name: model[name] for name in names})
    for candidates in (names, list(sent)):
        if len(candidates) == len(returned):
            return ArrayRecord(
                {name: records.described(array) for name, array in zip(candidates, returned, strict=True)}
            )
    return numbered


class Translator:
    """Pushes to and pulls from a Grid in whichever layout each node has turned out to need.

    A request can carry only one, since Flower's mods refuse a second ArrayRecord. So a node gets the usual one
    until its error names the other; the request is then sent again, and nobody above sees a failure.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._legacy_nodes: set[int] = set()
        self._sent: dict[str, tuple[str, Message, bool]] = {}  # the first id -> the latest id, the request, translated

    def push(self, request: Message, first_id: str = "") -> str:
        """Return the id that the reply will name, or "" if the Grid refuses the message.

        One message at a time: Flower's Grids disagree on how they mark a rejected one in a batch.
        """
        translated = request.metadata.dst_node_id in self._legacy_nodes and is_translatable(request)
        outgoing = (
            translate_request(request) if translated else flower.copy_message(request, records.detach(request.content))
        )
        if grid_id := next(iter(self._grid.push_messages([outgoing])), None) or "":
            self._sent[first_id or grid_id] = (grid_id, request, translated)
        return grid_id

    def forget(self, first_id: str) -> None:
        self._sent.pop(first_id, None)

    def pull(self, first_ids: Iterable[str]) -> Iterable[Message]:
        """Threads may call this at once, for different ids."""
        asked = {sent[0]: first_id for first_id in first_ids if (sent := self._sent.get(first_id))}
        for reply in list(self._grid.pull_messages(list(asked))) if asked else []:
            first_id = asked.pop(reply.metadata.reply_to_message_id, "")
            if (sent := self._sent.pop(first_id, None)) is None:
                continue
            _, request, translated = sent
            if not translated and asks_for_translation(reply, request):
                self._legacy_nodes.add(request.metadata.dst_node_id)
                if self.push(request, first_id):
                    continue
            answer = translate_reply(reply, request) if translated else reply
            flower.set_reply_to(answer, first_id)
            yield answer
