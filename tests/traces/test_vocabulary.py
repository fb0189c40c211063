import pytest

from rankwise.traces.columns import Activity, Role
from rankwise.traces.vocabulary import activity_of, role_of


@pytest.mark.parametrize(
    ("category", "name", "role"),
    [
        ("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)", Role.COMM),
        ("Kernel", "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclWorkElem)", Role.COMM),
        ("kernel", "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)", Role.COMM),
        ("kernel", "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", Role.COMM),
        ("kernel", "void deep_ep::internode::dispatch<false, 4>(int4*)", Role.COMM),
        ("kernel", "void deep_ep::layout::get_dispatch_layout<256>(long const*)", Role.COMPUTE),
        ("kernel", "triton_poi_fused_all_reduce_mul_0", Role.COMPUTE),
        ("kernel", "__amd_rocclr_copyBuffer", Role.COMPUTE),
        ("kernel", "void at::native::reduce_kernel<512, 1>(Op)", Role.COMPUTE),
        ("Memcpy", "Memcpy HtoD (Pageable -> Device)", Role.MEMORY),
        ("mtia_ccp_events", "dma_request", Role.MEMORY),
        ("cuda_sync", "Stream Sync", Role.IGNORED),
        ("gpu_user_annotation", "ProfilerStep#3", Role.IGNORED),
        ("Operator", "ProfilerStep#3", Role.STEP),
        ("cuda_runtime", "hipExtModuleLaunchKernel", Role.LAUNCH),
        ("xpu_runtime", "urEnqueueKernelLaunch", Role.LAUNCH),
        ("cuda_runtime", "cudaGraphLaunch", Role.LAUNCH),
        ("cuda_runtime", "hipDeviceSynchronize", Role.SYNC),
        ("user_annotation", "gloo:all_reduce", Role.HOST_COMM),
    ],
)
def test_roles(category, name, role):
    assert role_of(category, name) is role


@pytest.mark.parametrize(
    ("name", "activity"),
    [
        ("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", Activity.DATA_LOADING),
        ("gc.collect", Activity.GC),
        ("save_checkpoint", Activity.CHECKPOINT),
        ("_compile.compile_inner (dynamo_timed)", Activity.COMPILE),
        ("CheckpointFunctionBackward", None),
        ("activation_checkpoint", None),
        ("Torch-Compiled Region: 0/0", None),
        ("GCNConv", None),
    ],
)
def test_activities(name, activity):
    assert activity_of(Role.ANNOTATION, name) is activity
