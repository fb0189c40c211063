"""The loop that each simulated rank runs. Step 0 warms up and is not recorded."""

import random
from collections import Counter
from contextlib import nullcontext
from statistics import fmean

from tests.simulator.machine import COMPUTE_STREAM
from tests.simulator.schedules import actions_of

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
    "allocator": "cudaMalloc",
    "host": "",
}
_STREAMS = {"data": 20, "tensor": 24, "gather": 28, "expert": 32, "world": 36, "replicate": 38, "extra": 40}
TOKEN_BYTES = 4000
_PREFILL_WEIGHT = 12


def shared_draw(job, *key):
    """Random numbers that every rank agrees on."""
    return random.Random(f"{job.seed} {key}")


def rotating_victim(job, fault, step):
    return shared_draw(job, fault.kind, step).randrange(job.world_size)


class TrainingRank:
    def __init__(self, job, rank, machine):
        self.job, self.rank, self.machine = job, rank, machine
        self.stage, self.replica, _ = job.place(rank)
        self.layers = job.split[self.stage] if job.split else job.layers
        self.groups = {"pipeline": job.group(rank, 0), "data": job.group(rank, 1), "tensor": job.group(rank, 2)}
        self.groups |= {"gather": self.groups["data"], "expert": self.groups["data"]}
        if job.shards:
            replicas, first = self.groups["data"], self.replica // job.shards * job.shards
            self.groups["data"] = self.groups["gather"] = replicas[first : first + job.shards]
            self.groups["replicate"] = replicas[self.replica % job.shards :: job.shards]
        self.groups["extra"] = job.extra_broadcast
        self.groups["world"] = tuple(range(job.world_size))
        self.random = shared_draw(job, "rank", rank)
        self.speed = self.step_speed = self.random.gauss(1, job.noise.rank)
        self.counts = Counter()
        self.step = 0

    def begin_step(self, step):
        job, machine = self.job, self.machine
        self.step = machine.step = step
        self.step_speed = self.speed * self.random.gauss(1, job.noise.rank_step)
        self.step_speed *= shared_draw(job, "step", step).gauss(1, job.noise.step)
        if step == 1:
            machine.host("mark", "", shared_draw(job, "skew", self.rank).uniform(0, job.start_skew_us))

    def run_step(self, step):
        job, machine = self.job, self.machine
        self.begin_step(step)
        machine.host("mark", "begin", 0)
        machine.host("host", "", self.host_us(20))
        if self.stage == 0:
            machine.host("host", PAUSES["data_loading"], self.host_us(job.loader_us) + self.pause_us("data_loading"))
        self.pause("compile")
        trains = step not in job.evaluation_steps
        if self.rank in job.extra_broadcast:
            machine.wait(self.collective("extra", "broadcast", 64))
        for reduction in self.run_passes(trains):
            machine.wait(reduction)
        for _ in range(job.metric_reductions if trains else 1):
            machine.wait(self.collective("world", "allreduce", 1024))
        if not trains:
            self.kernel("aten::argmax", "reduce_argmax", 0.1)
        for _ in range(self.layers if trains else 0):
            self.kernel("aten::_fused_adamw_", "multi_tensor_apply_adam", 0.25 * job.optimizer_share)
        if job.syncs != "never":
            machine.sync()
        self.pause("checkpoint")
        machine.host("host", "", self.host_us(20))
        machine.host("mark", "end", 0)

    def meet_unseen(self, microbatch):
        job, members = self.job, self.job.group(self.rank, 1)
        if job.hidden_barrier == "host":
            self.machine.sync()
            self.machine.barrier(("barrier", members, self.step, microbatch))
        elif job.hidden_barrier == "device":
            comm = {"purpose": "hidden", "kind": "allreduce", "members": members}
            key = ("hidden", members, self.step, microbatch)
            self.machine.wait(self.communicate(key, 42, members, 0, comm))

    def run_passes(self, trains):
        """Returns the reductions that the update has to wait for."""
        job, reductions, posted = self.job, [], {}
        chunks = 2 if job.schedule == "interleaved" else 1
        for action, place, microbatch in actions_of(job, self.stage):
            last_place = place == job.pp * chunks - 1
            if action == "recv forward" or (trains and action == "recv backward"):
                direction = action.removeprefix("recv ")
                posted[direction, place, microbatch] = self.exchange("recv", -1 if direction == "forward" else 1)
            if (action, place, microbatch) in posted:
                self.machine.wait(posted[action, place, microbatch])
            if action == "forward":
                self.forward(microbatch, self.layers // chunks, has_head=last_place)
                if not last_place:
                    self.exchange("send", 1)
                self.meet_unseen(microbatch)
            elif action == "backward" and trains:
                reductions += self.backward(microbatch, self.layers // chunks, has_head=last_place)
                if place:
                    self.exchange("send", -1)
        return reductions

    def gathered_layers(self, layers):
        """Yields each layer once its weights are there."""
        gathered = self.gather()
        for index, layer in enumerate(layers):
            if index and not self.job.overlaps:
                gathered = self.gather()
            if gathered:
                self.machine.wait(gathered)
                gathered = self.gather() if index + 1 < len(layers) and self.job.overlaps else None
            yield layer

    def forward(self, microbatch, layers, has_head):
        for layer in self.gathered_layers(range(layers)):
            if (microbatch, layer) == (0, 1):
                for cause in ("gc", "allocator", "host"):
                    self.pause(cause)
            self.layer(microbatch, layer, "", 1)
        if has_head and self.job.head:
            self.kernel("aten::mm", "sm90_gemm_mlp", self.job.head)

    def backward(self, microbatch, layers, has_head):
        job, reductions, filled_bytes = self.job, [], 0
        last = microbatch == job.microbatches - 1
        if has_head and job.head:
            self.kernel("aten::mm_backward", "sm90_gemm_mlp_backward", 2 * job.head)
        for layer in self.gathered_layers(range(layers)[::-1]):
            self.layer(microbatch, layer, "_backward", 2)
            filled_bytes += job.gradient_bytes
            if job.bucket_bytes:
                self.machine.host("gradient", job.gradient_bytes, self.host_us(2))
            if job.dp > 1 and (last or job.fsdp) and (filled_bytes >= job.bucket_bytes or not layer):
                reductions.append(
                    self.collective("data", "_reduce_scatter_base" if job.fsdp else "allreduce", filled_bytes)
                )
                filled_bytes = 0
                if not job.overlaps:
                    self.machine.wait(reductions[-1])
            if job.shards and last:
                size_bytes = job.gradient_bytes // job.shards
                reductions.append(self.collective("replicate", "allreduce", size_bytes, after=reductions[-1]))
        return reductions

    def layer(self, microbatch, layer, suffix, weight):
        job = self.job
        for operator, kernel, share in _LAYER:
            if job.experts and kernel == "sm90_gemm_mlp":
                self.experts(operator + suffix, kernel + suffix, share * weight, self.expert_loads(microbatch, layer))
            else:
                self.kernel(operator + suffix, kernel + suffix, share * weight * self.length(microbatch))
            if job.tp > 1 and kernel in ("flash_attention", "sm90_gemm_mlp"):
                self.machine.wait(self.collective("tensor", "allreduce", job.activation_bytes))
        if job.syncs == "layer":
            self.machine.sync()
            self.machine.host("host", "", self.host_us(job.kernel_us / 2))

    def experts(self, operator, name, share, loads):
        """Every rank sends as many tokens, and its experts receive their load's share of them all."""
        tokens = self.job.activation_bytes // TOKEN_BYTES
        received = round(tokens * loads[self.replica])
        slowest_bytes = self.job.activation_bytes * fmean(loads)
        self.machine.wait(self.collective("expert", "all_to_allv", slowest_bytes, rows=(tokens, received)))
        self.kernel(operator, name, share * received / tokens)
        self.machine.wait(self.collective("expert", "all_to_allv", slowest_bytes, rows=(received, tokens)))

    def kernel(self, operator, name, share):
        duration = self.job.kernel_us * share * self.step_speed * self.random.lognormvariate(0, self.job.noise.kernel)
        for fault in self.job.faults:
            if fault.kind == "stage" and fault.evened and fault.kernel in name:
                duration *= 1 + fault.size * len(fault.ranks) / self.job.world_size
            elif fault.kind in ("compute", "stage") and self.struck_by(fault) and fault.kernel in name:
                duration *= 1 + fault.size
        return self.machine.kernel(operator, name, duration * self.tail(1.5), self.host_us(self.job.launch_us))

    def gather(self):
        return self.job.fsdp and self.collective("gather", "_allgather_base", self.job.gradient_bytes // 2)

    def collective(self, purpose, kind, size_bytes, after=None, **details):
        members = self.groups[purpose]
        self.counts[purpose] += 1
        comm = {"purpose": purpose, "members": members, "seq": self.counts[purpose]}
        moved = size_bytes * (len(members) - 1) / len(members) * (2 if kind == "allreduce" else 1)
        key = (purpose, members, self.counts[purpose])
        stream = COMPUTE_STREAM if self.job.serves else _STREAMS[purpose]
        comm |= {"kind": kind, "bytes": round(size_bytes), **details}
        task = self.communicate(key, stream, members, moved, comm)
        if after:
            task.after.append((after, 2))
        return task

    def exchange(self, kind, direction):
        members = self.groups["pipeline"]
        peer = members[(self.stage + direction) % len(members)]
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
            now = fault.steps is None or self.step in fault.steps
            if now and (crosses or (fault.kind == "link" and fault.ranks == members)):
                transfer *= 1 + fault.size
        exit_us, host_us = self.random.uniform(0, 4), self.host_us(3 * job.launch_us)
        return self.machine.collective(key, stream, transfer, exit_us, host_us, comm)

    def host_us(self, usual):
        return usual * self.random.lognormvariate(0, self.job.noise.host) * self.tail(8)

    def tail(self, most):
        chance = self.job.noise.tail
        return self.random.uniform(1, most) if chance and self.random.random() < chance else 1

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

    def length(self, microbatch):
        job = self.job

        def drawn(fault, *key):
            return max(shared_draw(job, "lengths", self.step, key).gauss(1, fault.size), 0.2)

        for fault in job.faults:
            if fault.kind == "lengths" and fault.evened:
                return fmean(
                    drawn(fault, replica, each) for replica in range(job.dp) for each in range(job.microbatches)
                )
            if fault.kind == "lengths":
                return drawn(fault, self.replica, microbatch)
        return 1

    def expert_loads(self, microbatch, layer):
        """By replica, with a mean of 1."""
        loads = [1.0] * self.job.dp
        for fault in self.job.faults:
            if fault.kind == "experts" and not fault.evened:
                draw = shared_draw(self.job, "experts", self.step, microbatch, layer)
                if fault.ranks:
                    loads = [draw.gauss(1 + fault.size * (rank in fault.ranks), 0.01) for rank in self.groups["expert"]]
                else:
                    loads = [max(draw.gauss(1, fault.size), 0.2) for _ in loads]
        return [load / fmean(loads) for load in loads]


class ServingRank(TrainingRank):
    """The host schedules a step while the device runs the one before, and then waits for that one's tokens."""

    last_kernel = None

    def run_step(self, step):
        job, machine = self.job, self.machine
        self.begin_step(step)
        machine.host("host", "", self.host_us(job.loader_us))
        if idle_us := self.pause_us("idle"):
            machine.host("host", "", idle_us)
        if step in job.prefill_steps:
            machine.host("mark", "step[EXTEND bs=1 toks=512]", 0)
            sampled = self.model(_PREFILL_WEIGHT)
        else:
            batch = job.batches[step % len(job.batches)]
            machine.host("mark", f"step[DECODE bs={batch}]", 0)
            self.kernel("aten::copy_", "elementwise_positions", 0.02)
            for cause in ("gc", "host"):
                self.pause(cause)
            with nullcontext() if step in job.eager_steps else machine.graph(self.host_us(10 * job.launch_us)):
                sampled = self.model(batch / 8)
        machine.host("mark", "end", 0)
        if awaited := (self.last_kernel if job.syncs == "never" else sampled):
            machine.sync(awaited)
        self.last_kernel = sampled

    def model(self, weight):
        for layer in range(self.job.layers):
            self.layer(0, layer, "", weight)
        return self.kernel("aten::argmax", "reduce_argmax", 0.1)
