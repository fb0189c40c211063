// Carries everything that ATen keeps for a thread, the profiler's state among it, to another thread.
#include <ATen/ThreadLocalState.h>

extern "C" {
void* capture() { return new at::ThreadLocalState(); }
void release(void* state) { delete static_cast<at::ThreadLocalState*>(state); }
void* enter(void* state) { return new at::ThreadLocalStateGuard(*static_cast<at::ThreadLocalState*>(state)); }
void leave(void* guard) { delete static_cast<at::ThreadLocalStateGuard*>(guard); }
}
