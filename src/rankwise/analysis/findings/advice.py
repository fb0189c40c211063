"""What to do about each finding."""

from rankwise.analysis.results import Cause, FindingKind
from rankwise.traces.idioms import Idiom

_SAVE = (
    "Save less often, or in the background. That gains less than the whole: training still waits for a copy, and the "
    "writer needs a free core. Unless it has alone=True, rankwise.checkpoint.save must be called by every rank with "
    "one path, and each then writes a part. Read it back with rankwise.checkpoint.load."
)
ONE_RANK = {
    Cause.DATA_LOADING: (
        "Check what differs in that rank's input: its shard's file sizes, its storage mount, and the cores left for "
        "its loader's workers. More num_workers or a higher prefetch_factor can hide the rest."
    ),
    Cause.GC: (
        "Find what that rank allocates and the others do not, such as logging or metrics. Or let all ranks "
        "collect rarely, and at the same step."
    ),
    Cause.CHECKPOINT: _SAVE,
    Cause.COMPILE: (
        "Run with TORCH_LOGS=recompiles to see which guard fails on that rank, then pad its inputs or mark the "
        "dimension that varies with torch._dynamo.mark_dynamic."
    ),
    Cause.HOST: (
        "Look for work that only that rank does (logging, evaluation) and for other processes on its cores. To name "
        "the code, record again with --stacks or with_stack=True, or run py-spy on that process."
    ),
}
SLOW_DEVICE = (
    "Nearly all its kernels are slower by the same factor, which points to the device. While the job runs, run "
    "`rankwise doctor` on {host}: it checks for throttling and errors. If that passes, check whether another process "
    "shares the device, and whether it gets larger batches."
)
SLOW_WORK = (
    "Compare the inputs of that work on this rank and on a peer (record with --shapes). If the shapes differ, balance "
    "the data or the experts. If not, save `rankwise doctor --json` on {host} and on its peers' hosts, and compare "
    "their {hardware} and versions with `rankwise doctor FILE...`."
)
EXTRA_WORK = (
    "Its peers do not run that work at all. Look for code under a test of the rank, such as logging or metrics, and "
    "run it less often, or share it out. To find the line, record with --stacks and run `rankwise ops --rank {rank}`."
)
ROTATING = {
    Cause.GC: "Make the ranks collect at the same steps, so that their pauses overlap.",
    Cause.COMPUTE: (
        "Even out the work per rank: pack or bucket sequences by length, balancing the sum of squared lengths for "
        "attention, or balance the experts' load with a capacity factor or an auxiliary loss."
    ),
    Cause.DATA_LOADING: (
        "Give the loaders slack to absorb slow batches: more num_workers, a higher prefetch_factor and "
        "persistent_workers=True. Then look for outsized samples and slow storage."
    ),
    Cause.HOST: (
        "Unnamed pauses like these are often Python's garbage collector. Record with `rankwise record`, which "
        "names collections, and add --stacks to name other code. If it is that, use rankwise.parallel.synchronize_gc."
    ),
}
BY_KIND = {
    FindingKind.SLOW_STAGE: (
        "Move layers from that stage to the others. The last stage also computes the logits and the loss, and the "
        "first the embedding, so they need fewer layers."
    ),
    FindingKind.SLOW_LINK: (
        "Find the link: start `-m rankwise bench --pairwise` with the job's own torchrun options, in place of its "
        "script. Then run `rankwise doctor` on the hosts at its ends, for NICs and NVLinks that are down or count "
        "errors. NCCL_DEBUG=INFO shows a fallback to sockets or PCIe."
    ),
    FindingKind.EXPOSED_COMMUNICATION: (
        "Overlap it with compute (smaller DDP buckets, FSDP prefetching, async tensor parallelism), or send less: "
        "reduce gradients in bf16, or accumulate them over more micro-batches. To see whether the fabric is at "
        "fault, run `rankwise bench --replay` on these traces."
    ),
    FindingKind.SMALL_COLLECTIVES: (
        "Merge them: flatten the tensors into one buffer, raise DDP's bucket_cap_mb, wrap larger FSDP units, and "
        "reduce metrics together, once every few steps."
    ),
    FindingKind.INPUT_BOUND: (
        "Load ahead of the step: raise num_workers and prefetch_factor, set pin_memory=True and "
        "persistent_workers=True, and move decoding or tokenising out of the training loop."
    ),
    FindingKind.LAUNCH_BOUND: (
        'Launch less per step: torch.compile(mode="reduce-overhead") or CUDA graphs, a fused optimiser, or a '
        "larger batch."
    ),
    FindingKind.HOST_SYNC: (
        'Find the calls with torch.cuda.set_sync_debug_mode("warn"). Keep values on the device instead of calling '
        ".item() or .cpu() in the step, and copy from pinned memory with non_blocking=True."
    ),
    FindingKind.PIPELINE_BUBBLE: (
        "Use more micro-batches per step, or an interleaved or zero-bubble schedule from torch.distributed.pipelining."
    ),
    FindingKind.RECOMPILE: (
        "Run with TORCH_LOGS=recompiles to see which guard fails, then pad the inputs or mark the dimension that "
        "varies with torch._dynamo.mark_dynamic."
    ),
    FindingKind.CHECKPOINT_STALL: _SAVE,
    FindingKind.SLOW_GEMM: (
        'Let PyTorch search for a better kernel: torch.compile(mode="max-autotune"), or TunableOp '
        "(PYTORCH_TUNABLEOP_ENABLED=1). Failing that, pad its sizes to multiples of 128, or split it in two."
    ),
    FindingKind.LAYOUT_CHANGES: (
        "Let torch.compile fold them into their neighbours, or keep the tensors in the layout that their consumers "
        "want and drop the .contiguous() calls."
    ),
    FindingKind.TINY_KERNELS: (
        'Fuse them with torch.compile, or replay them as CUDA graphs (mode="reduce-overhead"). In an optimiser, '
        "pass fused=True."
    ),
    FindingKind.STRAY_FP32: (
        "Bring that code under torch.autocast, and look for .float() calls before it. Where it needs fp32's range, "
        'allow TF32 with torch.set_float32_matmul_precision("high").'
    ),
    FindingKind.UNFUSED_ALL_REDUCE: (
        "If it is a sum, do both in one call, which on one host needs no socket. Pass None for the bias unless the add "
        "is to the result and the same on every rank. It has no gradient, so in training call it inside your "
        "autograd.Function."
    ),
    FindingKind.REDISTRIBUTION: (
        "Run one step under rankwise.parallel.explain_redistributions(), which gives each one's line and says whether "
        "the sharding rules remove it. If they do, turn them on before the model is built."
    ),
}
GATHERED_MOMENT = "Turn the sharding rules on before the model is built. Under them, call .item() on every rank."
UNFUSED = {
    Idiom.RMS_NORM: (
        "Patch the model before it is wrapped. Where that reports no change and the norm is over the last dimension, "
        "replace its arithmetic with rankwise.kernels.rms_norm(x, weight, eps)."
    ),
    Idiom.LAYER_NORM: (
        "If it is over the last dimension, replace its arithmetic with this call, which divides by sqrt(var + eps) "
        "with the biased variance. Otherwise use PyTorch's BatchNorm or GroupNorm."
    ),
    Idiom.CROSS_ENTROPY: (
        "Patch the model before it is wrapped. If that reports no change to the loss, call "
        "rankwise.kernels.cross_entropy(logits, target) in place of PyTorch's, with the classes last."
    ),
}
UNEVEN_ON_A_CPU = (
    "First record with --shapes, and compare the ranks with `rankwise ops --rank N`. If their inputs are alike, give "
    "each rank cores of its own. If not, bucket sequences by length, or balance the experts' load."
)
EXPOSED_LATENCY = "These are so small that their time is latency. Run fewer, or start them early with async_op=True."
UNTIMED_ON_A_GPU = "This remedy has not been timed on a GPU, so measure its gain with `rankwise diff`."
UNEVEN_GARBAGE = (
    "The ranks already collect together, but some have more to go through. Find what builds many Python objects within "
    "a step, such as parsing a shard, and move it to the loader's workers."
)
LOADER_RESTARTS = (
    "A wait in some steps only is often a loader that starts its workers for a new epoch: set persistent_workers=True. "
    "Otherwise look for outsized samples and slow storage, and raise prefetch_factor."
)
EXPOSED_SENDS = (
    "Post the sends and recvs early with batch_isend_irecv and compute meanwhile, or send less: bf16 activations, "
    "split across the tensor-parallel ranks."
)
CHANNELS_LAST = (
    "Use channels_last: call .to(memory_format=torch.channels_last) on the model and on its input, so that "
    "convolutions get the layout they want. On ROCm, also set PYTORCH_MIOPEN_SUGGEST_NHWC=1."
)
RECORD_LIGHTLY = "Suspect the profiler's overhead first: record again more lightly before acting. If it remains,"
ONE_PAUSE = (
    "Find the code behind that pause: record again with --stacks or with_stack=True, or wrap the suspects in "
    "torch.profiler.record_function. Then move it off the training thread, or run it less often."
)
