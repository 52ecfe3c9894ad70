"""ETDumps as the runtime's C++ writes them, for devices that are not here."""

import json

from executorch.devtools.etdump import schema_flatcc as schema
from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

START = 10**9


def event(name, instruction, start, ticks):
    return schema.ProfileEvent(name, 0, instruction, -1, None, None, start, start + ticks)


def logged(name, instruction, start, ticks):
    """By a delegate."""
    return schema.ProfileEvent(None, 0, instruction, -1, name, None, start, start + ticks)


def block(events, bundled_input=-1):
    wrapped = [schema.Event(each, None, None) for each in events]
    return schema.RunData("Execute", bundled_input, [], wrapped)


def one_delegate(ticks, *inside, start=START, bundled_input=-1):
    """A call of a program that is one delegate. Events are written as they end."""
    ends = [event("DELEGATE_CALL", 0, start, ticks), event("Method::execute", -1, start, ticks)]
    return block([*inside, *ends], bundled_input)


def write(path, *blocks):
    data = serialize_to_etdump_flatcc(schema.ETDumpFlatCC(0, list(blocks)))
    # The runtime writes a size in front.
    path.write_bytes(data if data[8:10] == b"ED" else len(data).to_bytes(4, "little") + data)
    return path


def vulkan_call(instruction, start, shaders, count, *, node_ids=True, resize=False):
    """One delegate call's events. `shaders` has each call's name and time, in nanoseconds.

    `count` is the process's count of operators and outputs before this graph was built.
    """

    def shader(kernel, number, place):
        fields = {"kernel_name": kernel, "operator_id": number, "dispatch_id": number}
        if place is not None:
            node_id = {"delegate_node_id": place} if node_ids else {}
            fields = {"operator": {"name": shaders[place][0], **node_id, "args": []}, **fields}
        return json.dumps(fields)

    last, gpu_clock = len(shaders) - 1, 5 * 10**14
    dispatched = [(shader("nchw_to_image_texture3d_float", count, 0 if count else None), 100_000)]
    for place, (name, ns) in enumerate(shaders):
        dispatched.append((shader(f"{name.split('.')[1]}_float", count + place + 1, place), ns))
    dispatched.append((shader("image_to_nchw_texture3d_float", count + last + 2, last), 100_000))
    on_gpu = sum(ns for _, ns in dispatched)
    events = [logged("ETVK_COPY_INPUTS", instruction, start + 10, 50_000)]
    if resize:
        events.append(logged("ETVK_RESIZE", instruction, start + 60_000, 30_000))
    events.append(
        logged("ETVK_COMPUTE_GRAPH_EXECUTE", instruction, start + 100_000, on_gpu + 100_000)
    )
    for name, ns in dispatched:
        events.append(logged(name, instruction, gpu_clock, ns))
        gpu_clock += ns
    events.append(logged("ETVK_COPY_OUTPUTS", instruction, start + on_gpu + 250_000, 50_000))
    events.append(logged("ETVK_EXECUTE", instruction, start + 5, on_gpu + 350_000))
    return [*events, event("DELEGATE_CALL", instruction, start, on_gpu + 400_000)]
