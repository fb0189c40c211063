"""The training loop that each simulated rank runs. Step 0 warms up and is not recorded."""

import random
from collections import Counter
from dataclasses import replace

from tests.simulator.machine import Machine, solve

_LAYER = (
    ("aten::layer_norm", "layer_norm_kernel", 0.15),
    ("aten::mm", "sm90_gemm_qkv", 1.0),
    ("aten::scaled_dot_product_attention", "flash_attention", 0.9),
    ("aten::mm", "sm90_gemm_mlp", 1.6),
    ("aten::gelu", "elementwise_gelu", 0.2),
)
PAUSES = {
    "data_loading": "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
    "gc": "Python GC",
    "checkpoint": "save_checkpoint",
    "compile": "_compile.compile_inner (dynamo_timed)",
    "host": "",
}
_STREAMS = {"data": 20, "tensor": 24, "gather": 28, "expert": 32, "world": 36}


def simulate(job):
    """Each rank's tasks, with their times."""
    meetings = {}
    ranks = [_Rank(job, rank, Machine(meetings)) for rank in range(job.world_size)]
    for rank in ranks:
        for step in range(job.steps + 1):
            rank.run_step(step)
    solve([rank.machine for rank in ranks])
    return [rank.machine.tasks for rank in ranks]


def step_us(job):
    tasks = [task for rank in simulate(replace(job, start_skew_us=0)) for task in rank]
    return (max(task.end for task in tasks) - max(task.end for task in tasks if task.step == 0)) / job.steps


def true_gain_us(job, fault):
    """By running the job again, with the same noise, without the fault."""
    return step_us(job) - step_us(replace(job, faults=tuple(each for each in job.faults if each is not fault)))


def shared_draw(job, *key):
    """Random numbers that every rank agrees on."""
    return random.Random(f"{job.seed} {key}")


def rotating_victim(job, fault, step):
    return shared_draw(job, fault.kind, step).randrange(job.world_size)


class _Rank:
    def __init__(self, job, rank, machine):
        self.job, self.rank, self.machine = job, rank, machine
        self.stage, self.replica, _ = job.place(rank)
        self.groups = {"pipeline": job.group(rank, 0), "data": job.group(rank, 1), "tensor": job.group(rank, 2)}
        self.groups |= {"gather": self.groups["data"], "expert": self.groups["data"]}
        self.groups["world"] = tuple(range(job.world_size))
        self.random = shared_draw(job, "rank", rank)
        self.speed = self.step_speed = self.random.gauss(1, job.noise.rank)
        self.counts = Counter()
        self.step = 0

    def run_step(self, step):
        job, machine = self.job, self.machine
        self.step = machine.step = step
        self.step_speed = self.speed * self.random.gauss(1, job.noise.rank_step)
        self.step_speed *= shared_draw(job, "step", step).gauss(1, job.noise.step)
        if step == 1:
            machine.host("mark", "", shared_draw(job, "skew", self.rank).uniform(0, job.start_skew_us))
        machine.host("mark", "begin", 0)
        machine.host("host", "", self.host_us(20))
        if self.stage == 0:
            machine.host("host", PAUSES["data_loading"], self.host_us(job.loader_us) + self.pause_us("data_loading"))
        self.pause("compile")
        reductions = []
        for direction, microbatch in self.schedule():
            if direction == "forward":
                self.forward(microbatch)
            else:
                reductions += self.backward(microbatch, last=microbatch == job.microbatches - 1)
        for reduction in reductions:
            machine.wait(reduction)
        for _ in range(job.metric_reductions):
            machine.wait(self.collective("world", "allreduce", 1024))
        for _ in range(job.layers):
            self.kernel("aten::_fused_adamw_", "multi_tensor_apply_adam", 0.25)
        if job.syncs != "never":
            machine.sync()
        self.pause("checkpoint")
        machine.host("host", "", self.host_us(20))
        machine.host("mark", "end", 0)

    def schedule(self):
        count = self.job.microbatches
        ahead = count if self.job.schedule == "gpipe" else min(self.job.pp - self.stage - 1, count)
        yield from (("forward", index) for index in range(ahead))
        for index in range(count):
            if index + ahead < count:
                yield "forward", index + ahead
            yield "backward", index

    def forward(self, microbatch):
        job = self.job
        if self.stage:
            self.machine.wait(self.exchange("recv", -1))
        gathered = self.gather()
        for layer in range(job.layers):
            if gathered:
                self.machine.wait(gathered)
                gathered = self.gather() if layer + 1 < job.layers else None
            if (microbatch, layer) == (0, 1):
                self.pause("gc")
                self.pause("host")
            self.layer(microbatch, layer, "", 1)
        if self.stage + 1 < job.pp:
            self.exchange("send", 1)

    def backward(self, microbatch, last):
        job, reductions = self.job, []
        if self.stage + 1 < job.pp:
            self.machine.wait(self.exchange("recv", 1))
        gathered = self.gather()
        for layer in reversed(range(job.layers)):
            if gathered:
                self.machine.wait(gathered)
                gathered = self.gather() if layer else None
            self.layer(microbatch, layer, "_backward", 2)
            if job.dp > 1 and (last or job.fsdp):
                kind = "_reduce_scatter_base" if job.fsdp else "allreduce"
                reductions.append(self.collective("data", kind, job.gradient_bytes))
        if self.stage:
            self.exchange("send", -1)
        return reductions

    def layer(self, microbatch, layer, suffix, weight):
        job = self.job
        weight *= self.unevenness("lengths", self.replica, microbatch)
        for operator, kernel, share in _LAYER:
            routed = job.experts and kernel == "sm90_gemm_mlp"
            if routed:
                self.machine.wait(self.collective("expert", "all_to_allv", job.activation_bytes))
                share *= self.unevenness("experts", self.replica, microbatch, layer)
            self.kernel(operator + suffix, kernel + suffix, share * weight)
            if routed:
                self.machine.wait(self.collective("expert", "all_to_allv", job.activation_bytes))
            if job.tp > 1 and kernel in ("flash_attention", "sm90_gemm_mlp"):
                self.machine.wait(self.collective("tensor", "allreduce", job.activation_bytes))
        if job.syncs == "layer":
            self.machine.sync()
            self.machine.host("host", "", self.host_us(job.kernel_us / 2))

    def kernel(self, operator, name, share):
        duration = self.job.kernel_us * share * self.step_speed * self.random.lognormvariate(0, self.job.noise.kernel)
        for fault in self.job.faults:
            if fault.kind in ("compute", "stage") and self.struck_by(fault) and fault.kernel in name:
                duration *= 1 + fault.size
        self.machine.kernel(operator, name, duration, self.host_us(self.job.launch_us))

    def gather(self):
        return self.job.fsdp and self.collective("gather", "_allgather_base", self.job.gradient_bytes // 2)

    def collective(self, purpose, kind, size_bytes):
        members = self.groups[purpose]
        self.counts[purpose] += 1
        comm = {"purpose": purpose, "members": members, "seq": self.counts[purpose]}
        moved = size_bytes * (len(members) - 1) / len(members) * (2 if kind == "allreduce" else 1)
        key = (purpose, members, self.counts[purpose])
        return self.communicate(key, _STREAMS[purpose], members, moved, comm | {"kind": kind, "bytes": size_bytes})

    def exchange(self, kind, direction):
        members = self.groups["pipeline"]
        peer = members[self.stage + direction]
        ends = (self.rank, peer) if kind == "send" else (peer, self.rank)
        self.counts[ends] += 1
        self.counts["pipeline"] += 1
        size_bytes = self.job.activation_bytes
        comm = {"purpose": "pipeline", "members": members, "seq": self.counts["pipeline"], "peer": peer}
        stream = 44 + 2 * direction + (kind == "send")
        key = (ends, self.counts[ends])
        return self.communicate(
            key, stream, tuple(sorted(ends)), size_bytes, comm | {"kind": kind, "bytes": size_bytes}
        )

    def communicate(self, key, stream, members, moved_bytes, comm):
        job = self.job
        remote = len({job.host_of(member) for member in members}) > 1
        transfer = (25 + moved_bytes / job.bytes_per_us / (1 if remote else 5)) * shared_draw(job, key).lognormvariate(
            0, job.noise.transfer
        )
        for fault in job.faults:
            crosses = fault.kind == "nic" and remote and set(fault.ranks) & set(members)
            if crosses or (fault.kind == "link" and fault.ranks == members):
                transfer *= 1 + fault.size
        exit_us, host_us = self.random.uniform(0, 4), self.host_us(3 * job.launch_us)
        return self.machine.collective(key, stream, transfer, exit_us, host_us, comm)

    def host_us(self, usual):
        return usual * self.random.lognormvariate(0, self.job.noise.host)

    def struck_by(self, fault):
        return self.rank in fault.ranks and (fault.steps is None or self.step in fault.steps)

    def pause_us(self, cause):
        return sum(
            fault.size * shared_draw(self.job, cause, self.rank, self.step).uniform(0.9, 1.1)
            for fault in self.job.faults
            if (fault.kind == cause and self.struck_by(fault))
            or (fault.kind == f"rotating_{cause}" and rotating_victim(self.job, fault, self.step) == self.rank)
        )

    def pause(self, cause):
        if duration := self.pause_us(cause):
            self.machine.host("host", PAUSES[cause], duration)

    def unevenness(self, kind, *key):
        sizes = [fault.size for fault in self.job.faults if fault.kind == kind]
        return max(shared_draw(self.job, kind, self.step, key).gauss(1, sizes[0]), 0.2) if sizes else 1
