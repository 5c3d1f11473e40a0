"""One exported agent in a process of its own, with only NumPy and onnxruntime. `fleet.py` starts it.

It reads observations from stdin, writes actions to stdout, and exchanges messages with its peers by UDP.
Loopback has no broadcast, so a radio's frame is one datagram to each peer.
"""

import contextlib
import json
import runpy
import socket
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def write_event(**event: Any) -> None:
    print(json.dumps(event), flush=True)


directory = Path(sys.argv[1])
manifest = json.loads((directory / "manifest.json").read_bytes())
wire = runpy.run_path(str(directory / "wire.py"))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
models = {
    call["name"]: onnxruntime.InferenceSession(directory / call["file"], options)
    for call in manifest["calls"]
}
values = {name: np.zeros(value["shape"], value["dtype"]) for name, value in manifest["values"].items()}

udp_socket = socket.socket(type=socket.SOCK_DGRAM)
udp_socket.bind(("127.0.0.1", 0))
udp_socket.setblocking(False)
write_event(port=udp_socket.getsockname()[1])
ports = json.loads(input())
addresses = [None if peer is None else ("127.0.0.1", ports[peer]) for peer in manifest["peers"]]


def exchange_messages(names: dict[str, Any], layout: dict[str, Any]) -> list[int]:
    """Send on the open links, wait for the others, and read the inbox. Return each payload's size."""
    slots = np.flatnonzero(values[names["open"]]).repeat(names["copies"])
    sizes = []
    for slot in slots:
        rows = values[names["message"]] if "message" in names else np.zeros((1, 0))
        sizes.append(udp_socket.sendto(wire["pack_payload"](rows[slot % len(rows)], layout), addresses[slot]))
    write_event(posted=True)
    input()
    received, inbox = (
        values.get(names.get(kind), np.zeros((len(addresses), 0))) for kind in ("received", "inbox")
    )
    received[:], inbox[:] = 0, 0
    with contextlib.suppress(BlockingIOError):
        while True:
            payload, sender = udp_socket.recvfrom(65_536)
            slot = addresses.index(sender)
            received[slot], inbox[slot] = 1, wire["unpack_payload"](payload, layout)
    write_event(read=True)
    input()
    return sizes


for line in sys.stdin:
    values |= {
        name: np.array(value, values[name].dtype)
        for name, value in json.loads(line).items()
        if name in values
    }
    sent, frames, payload_bytes, seconds = 0, 0, 0, 0.0
    for call in manifest["calls"]:
        start_time = time.perf_counter()
        outputs = models[call["name"]].run(call["outputs"], {name: values[name] for name in call["inputs"]})
        seconds += time.perf_counter() - start_time
        values |= zip(call["outputs"], outputs, strict=True)
        sizes = exchange_messages(call["sends"], call["wire"]) if "sends" in call else []
        frame_sizes = sizes[:1] if manifest["channel"] == "radio" else sizes
        sent, frames = sent + len(sizes), frames + len(frame_sizes)
        payload_bytes += sum(frame_sizes)
    if "next_state" in values:
        values["state"] = values["next_state"]
    write_event(
        action=values["action"].tolist(),
        sent=sent,
        frames=frames,
        payload_bytes=payload_bytes,
        seconds=seconds,
    )
