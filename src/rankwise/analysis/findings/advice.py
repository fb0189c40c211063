"""What to do about each finding."""

from rankwise.analysis.results import Cause, FindingKind

ONE_RANK = {
    Cause.DATA_LOADING: (
        "Check what differs in that rank's input: its shard's file sizes, its storage mount, and the cores left for "
        "its loader's workers. More num_workers or a higher prefetch_factor can hide the rest."
    ),
    Cause.GC: (
        "Find what that rank allocates and the others do not, such as logging or metrics. Call gc.freeze() after "
        "set-up, or gc.disable() with a gc.collect() on every rank at the same step."
    ),
    Cause.CHECKPOINT: (
        "Let every rank write its own shard with torch.distributed.checkpoint, and use async_save to take the "
        "writing out of the step."
    ),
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
    "Nearly all its kernels are slower by the same factor, which points to the device: check its clocks, power and "
    "temperature (nvidia-smi -q -d PERFORMANCE, or rocm-smi) and whether another process shares it. If those are "
    "fine, check whether it gets larger batches."
)
SLOW_WORK = (
    "Compare the inputs of that work on this rank and on a peer (record_shapes=True). If the shapes differ, balance "
    "the data or the experts. If not, check that rank's {hardware} and library versions."
)
ROTATING = {
    Cause.GC: (
        "Make the ranks collect together: call gc.disable() after set-up, then gc.collect() on every rank at the "
        "same step, every few hundred steps."
    ),
    Cause.COMPUTE: (
        "Even out the work per rank: pack or bucket sequences by length, balancing the sum of squared lengths for "
        "attention, or balance the experts' load with a capacity factor or an auxiliary loss."
    ),
    Cause.DATA_LOADING: (
        "Give the loaders slack to absorb slow batches: more num_workers, a higher prefetch_factor and "
        "persistent_workers=True. Then look for outsized samples and slow storage."
    ),
    Cause.HOST: (
        "Unnamed pauses like these are often Python's garbage collector. Try gc.disable() with a gc.collect() on "
        "every rank at the same step, or record with --stacks or with_stack=True to name the code."
    ),
}
BY_KIND = {
    FindingKind.SLOW_STAGE: (
        "Move layers from that stage to the others. The last stage also computes the logits and the loss, and the "
        "first the embedding, so they need fewer layers."
    ),
    FindingKind.SLOW_LINK: (
        "Run an all-reduce benchmark on those ranks and on a like group. Check their NICs and NVLinks for errors and "
        "for links below full width, and NCCL_DEBUG=INFO for a fallback to sockets or PCIe."
    ),
    FindingKind.EXPOSED_COMMUNICATION: (
        "Overlap it with compute (smaller DDP buckets, FSDP prefetching, async tensor parallelism), or send less: "
        "reduce gradients in bf16, or accumulate them over more micro-batches."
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
    FindingKind.CHECKPOINT_STALL: (
        "Use torch.distributed.checkpoint.async_save, so that training waits only for the copy to host memory, or "
        "save less often."
    ),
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
}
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
