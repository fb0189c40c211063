"""Writes snapshots in the format of PyTorch's CUDA allocator, for a small model of a training job."""

import pickle

MB = 1_000_000
TORCH = "/env/lib/python3.12/site-packages/torch"


def frames(*places):
    """From `file:line:function`, outermost first."""
    parts = [place.rsplit(":", 2) for place in reversed(places)]
    return [{"filename": file, "line": int(line), "name": name} for file, line, name in parts]


class Allocator:
    """Each block has a segment of its own, which is cached and reused for the same size."""

    def __init__(self, device=0):
        self.device, self.events, self.annotations, self.time_us = device, [], [], 1_700_000_000_000_000
        self.live, self.cached, self.extra_segments, self.peak = {}, [], [], 0
        self._next_address = 1 << 40

    def _event(self, action, **fields):
        self.time_us += 10
        self.events.append({"action": action, "stream": 0, "time_us": self.time_us, "frames": [], **fields})

    def alloc(self, size, stack=()):
        reused = next((block for block in self.cached if block[1] == size), None)
        if reused:
            self.cached.remove(reused)
            address = reused[0]
        else:
            address, self._next_address = self._next_address, self._next_address + size
            self._event("segment_alloc", addr=address, size=size)
        self.live[address] = (size, stack)
        self._event("alloc", addr=address, size=size, frames=stack or [])
        self.peak = max(self.peak, sum(size for size, _ in self.live.values()))
        return address

    def free(self, *addresses, stack=()):
        for address in addresses:
            size, _ = self.live.pop(address)
            self.cached.append((address, size))
            self._event("free_requested", addr=address, size=size, frames=stack or [])
            self._event("free_completed", addr=address, size=size, frames=stack or [])

    def fail(self, size, device_free, stack=()):
        while self.cached:
            address, cached = self.cached.pop()
            self._event("segment_free", addr=address, size=cached)
        self._event("oom", size=size, device_free=device_free, frames=stack or [])

    def split_segment(self, used, unused):
        """One from before the history, of which a part is free."""
        address, self._next_address = self._next_address, self._next_address + used + unused
        blocks = [_block(address, used, "active_allocated", []), _block(address + used, unused, "inactive", [])]
        self.extra_segments.append(self._segment(address, blocks))

    def annotate(self, name, stage):
        self.time_us += 10
        self.annotations.append({"name": name, "stage": stage, "device": self.device, "time_us": self.time_us})

    def _segment(self, address, blocks):
        total = sum(block["size"] for block in blocks)
        return {
            "device": self.device,
            "address": address,
            "total_size": total,
            "segment_pool_id": (0, 0),
            "blocks": blocks,
        }

    def snapshot(self, max_entries=None):
        blocks = [_block(address, size, "active_allocated", stack) for address, (size, stack) in self.live.items()]
        blocks += [_block(address, size, "inactive", []) for address, size in self.cached]
        return {
            "segments": [self._segment(block["address"], [block]) for block in blocks] + self.extra_segments,
            "device_traces": [[]] * self.device + [self.events[-(max_entries or len(self.events)) :]],
            "external_annotations": self.annotations,
        }


def _block(address, size, state, stack):
    return {"address": address, "size": size, "requested_size": size, "state": state, "frames": stack or []}


def save(path, snapshot, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(snapshot, protocol))
    return path


def train(allocator, steps=8, layers=4, batch=4, each_step=None, annotated=True, checkpoint=False):
    """A layer has 10 MB of weights, and for each sample keeps 3 MB inside it and 1 MB as its output."""

    def in_loop(line, *inner):
        return frames("/job/train.py:50:<module>", f"/job/train.py:{line}:main", *inner)

    def layer_pass(recomputed=False):
        outer = ["/job/train.py:50:<module>", "/job/train.py:21:main", "/job/model.py:30:forward"]
        outer = [f"{TORCH}/utils/checkpoint.py:1:unpack_hook"] if recomputed else outer
        inner = allocator.alloc(3 * MB * batch, frames(*outer, "/job/model.py:10:forward"))
        return inner, None if recomputed else allocator.alloc(MB * batch, frames(*outer, "/job/model.py:11:forward"))

    for _ in range(layers):
        allocator.alloc(10 * MB, in_loop(5, "/job/model.py:5:__init__", f"{TORCH}/nn/modules/linear.py:9:__init__"))
    gradients = []
    for step in range(steps):
        allocator.free(*gradients, stack=in_loop(19, f"{TORCH}/optim/optimizer.py:9:zero_grad"))
        inputs, saved, gradients = allocator.alloc(1000 * batch, in_loop(20)), [], []
        for _ in range(layers):
            saved.append(layer_pass())
            if checkpoint:
                allocator.free(saved[-1][0])
        flowing = allocator.alloc(MB * batch)
        for inner, output in reversed(saved):
            allocator.free(output)
            inner = layer_pass(recomputed=True)[0] if checkpoint else inner
            gradients.append(allocator.alloc(10 * MB))
            flowing, used = allocator.alloc(MB * batch), flowing
            allocator.free(inner, used)
        allocator.free(flowing, inputs)
        for _ in range(0 if step else layers):
            allocator.alloc(20 * MB, in_loop(23, f"{TORCH}/optim/adam.py:9:_init_group"))
        if each_step:
            each_step(step, in_loop)
        if annotated:
            allocator.annotate("Optimizer.step#Adam.step", "END")
    return allocator


def large_snapshot(size_bytes, shares_lists):
    """Steps of a model of 32 layers, with stacks of 100 frames that are mostly C++'s, as real ones are."""
    native = frames(*(f"??:0:native_{depth}" for depth in range(90)))
    pool = {}

    def whole_stack(stack):
        own = [pool.setdefault(tuple(frame.values()), frame) for frame in stack]
        return pool.setdefault(tuple(map(id, own)), native + own)

    def events(steps):
        made = train(Allocator(), steps, layers=32, annotated=False)
        return made.snapshot(), [event | {"frames": whole_stack(event["frames"])} for event in made.events]

    (_, first), (snapshot, both) = events(2), events(3)
    step = both[len(first) :]

    def repeated(count):
        return [
            event
            | {
                "time_us": event["time_us"] + 10 * len(step) * turn,
                "frames": event["frames"] if shares_lists else event["frames"][:],
            }
            for turn in range(count)
            for event in step
        ]

    def with_steps(count):
        return snapshot | {"device_traces": [first + repeated(count)]}

    bytes_per_step = (len(pickle.dumps(with_steps(20))) - len(pickle.dumps(with_steps(10)))) // 10
    return with_steps(size_bytes // bytes_per_step)
