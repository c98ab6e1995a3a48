"""What passes between a node and its worker. Nothing is pickled: the worker runs code that the server has sent."""

from io import BufferedIOBase

from flwr.app import Context, Message, RecordDict

from fedext.wire import fleet_api, flower, parcel

DEVICE = "fedext-worker"  # a record that the worker adds to a reply, and the node takes out
_LENGTH_BYTES = 8


def send(pipe: BufferedIOBase, *frames: bytes) -> None:
    for frame in frames:
        pipe.writelines([len(frame).to_bytes(_LENGTH_BYTES), frame])
    pipe.flush()


def receive(pipe: BufferedIOBase) -> bytes:
    head = pipe.read(_LENGTH_BYTES)
    frame = pipe.read(length := int.from_bytes(head))
    if len(head) + len(frame) < _LENGTH_BYTES + length:
        raise EOFError
    return frame


def frames_of(message: Message, context: Context) -> list[bytes]:
    """A request goes down with its context, and a reply comes up with what the app has made of that."""
    content = message.content if message.has_content() else RecordDict()
    shell = flower.copy_message(message, RecordDict()) if message.has_content() else message
    stateless = flower.shallow_copy(context, state=RecordDict())
    frames = [fleet_api.message_to_proto(shell).SerializeToString()]
    frames.append(fleet_api.context_to_proto(stateless).SerializeToString())
    for outline, data in map(parcel.pack, (content, context.state)):
        frames += [outline, *data]
    return frames


def receive_task(pipe: BufferedIOBase) -> tuple[Message, Context]:
    shell = fleet_api.message_from_proto(fleet_api.ProtoMessage.FromString(receive(pipe)))
    context = fleet_api.context_from_proto(fleet_api.ProtoContext.FromString(receive(pipe)))
    content, context.state = (parcel.unpack(receive(pipe), lambda _: receive(pipe)) for _ in range(2))
    return flower.copy_message(shell, content) if shell.has_content() else shell, context
