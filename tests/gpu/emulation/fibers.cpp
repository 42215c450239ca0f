// The scheduler behind cuda_runtime.h. It is compiled without ThreadSanitizer's instrumentation,
// and with FIBERS_FOR_TSAN tells it of each fiber and barrier.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#if defined(FIBERS_FOR_TSAN)
#include <sanitizer/tsan_interface.h>
#elif defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;

// Once tools/host_work.py has set this to 0, a launch only adds 1 to it.
__attribute__((visibility("default"))) long skipped_launches = -1;

// An H100, unless EMULATED_GPU gives another major version, processor count and shared memory.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  int values[] = {9, 132, 227 * 1024};
  if (const char* gpu = std::getenv("EMULATED_GPU")) {
    std::sscanf(gpu, "%d,%d,%d", values, values + 1, values + 2);
  }
  *value = values[name];
  return cudaSuccess;
}

namespace emulation {
namespace {

constexpr size_t kStackBytes = 64 * 1024;

// A processor holds one block, and a cluster lies within a GPC of this many, or in the smaller one
// of those left over. So clusters of 8 reach 120 of 132.
constexpr int kGpcSize = 17;

struct Fiber {
  void* jump[5];
  ucontext_t context;
  std::unique_ptr<char[]> stack;
  const void* stack_bottom = nullptr;
  size_t stack_bytes = kStackBytes;
  void* tsan = nullptr;
  bool started = false;
  unsigned thread = 0, rank = 0, exchanges = 0;
  Fiber* next = nullptr;
};

// Fibers must not allocate or copy memory here, as ThreadSanitizer would see that through libc.
struct Queue {
  Fiber *first = nullptr, *last = nullptr;
  unsigned size = 0;

  void push(Fiber* fiber) {
    (size++ ? last->next : first) = fiber;
    last = fiber;
  }

  Fiber* pop() {
    Fiber* fiber = first;
    first = fiber->next, --size;
    return fiber;
  }

  void move_before(Queue& other) {
    last->next = other.first;
    other = {first, other.size ? other.last : last, size + other.size};
    size = 0;
  }
};

struct Barrier {
  unsigned count = 0, generation = 0;
  Queue waiting;
  // Two tokens in turn, or a fiber that has gone on to the next barrier would pass for ordered
  // before one that has not yet left this.
  char tokens[2];
};

struct Warp {
  Barrier barrier;
  Offer offers[2][32];
};

struct Mailbox {
  Barrier phases;
  int arrivals = 0, bytes = 0;
};

struct Cluster {
  dim3 first_block;
  std::vector<std::unique_ptr<char[]>> shared;
  std::vector<Barrier> blocks;
  std::vector<Warp> warps;
  Barrier all;
  Mailbox mailboxes[128];
  unsigned open_mailboxes = 0;
  unsigned finished = 0;
};

std::mutex device;
std::map<const void*, int> allowed_shared_bytes, allowed_large_clusters;
std::deque<Fiber> fibers;
Queue ready;
Fiber host, *current = &host;
Cluster* cluster;
std::function<void()>* body;
char launched, ended;

void release([[maybe_unused]] void* token) {
#if defined(FIBERS_FOR_TSAN)
  __tsan_release(token);
#endif
}

void acquire([[maybe_unused]] void* token) {
#if defined(FIBERS_FOR_TSAN)
  __tsan_acquire(token);
#endif
}

void arrived() {
#if defined(__SANITIZE_ADDRESS__)
  const void* bottom;
  size_t bytes;
  __sanitizer_finish_switch_fiber(nullptr, &bottom, &bytes);
  if (!host.stack_bottom) host.stack_bottom = bottom, host.stack_bytes = bytes;
#endif
}

// The built-in jumps make no system call, and no sanitizer intercepts them.
__attribute__((noinline, no_sanitize("address"))) void enter(Fiber* next) {
  if (next->started) __builtin_longjmp(next->jump, 1);
  next->started = true;
  setcontext(&next->context);
}

__attribute__((noinline, no_sanitize("address"))) void suspend() {
  Fiber *self = current, *next = &host;
  if (ready.size) next = ready.pop();
  if (next == self) return;
  current = next;
  threadIdx = dim3(next->thread, 0, 0);
  blockIdx = dim3(cluster->first_block.x + next->rank, cluster->first_block.y, 0);
  if (__builtin_setjmp(self->jump) == 0) {
#if defined(FIBERS_FOR_TSAN)
    __tsan_switch_to_fiber(next->tsan, __tsan_switch_to_fiber_no_sync);
#elif defined(__SANITIZE_ADDRESS__)
    void* unused;
    __sanitizer_start_switch_fiber(&unused, next->stack_bottom, next->stack_bytes);
#endif
    enter(next);
  }
  arrived();
}

void wait_at(Barrier& barrier, bool orders_memory) {
  char* token = barrier.tokens + barrier.generation % 2;
  if (orders_memory) release(token);
  barrier.waiting.push(current);
  if (barrier.waiting.size == barrier.count) {
    // At the front, so that one warp runs as far ahead of the others as the barriers allow.
    barrier.waiting.move_before(ready);
    ++barrier.generation;
  }
  suspend();
  if (orders_memory) acquire(token);
}

void serve() {
  arrived();
  for (;;) {
    acquire(&launched);
    (*body)();
    release(&ended);
    ++cluster->finished;
    suspend();
  }
}

Fiber& fiber(size_t index) {
  if (index < fibers.size()) return fibers[index];
  Fiber& made = fibers.emplace_back();
  made.stack.reset(new char[kStackBytes]);
  made.stack_bottom = made.stack.get();
  getcontext(&made.context);
  made.context.uc_stack = {made.stack.get(), 0, kStackBytes};
  makecontext(&made.context, serve, 0);
#if defined(FIBERS_FOR_TSAN)
  made.tsan = __tsan_create_fiber(0);
#endif
  return made;
}

void run_cluster(dim3 first_block, unsigned size, size_t shared_bytes) {
  const unsigned threads = blockDim.x;
  Cluster state;
  state.first_block = first_block;
  state.blocks.resize(size);
  state.warps.resize(size * threads / 32);
  state.all.count = size * threads;
  for (Warp& warp : state.warps) warp.barrier.count = 32;
  for (Barrier& block : state.blocks) {
    block.count = threads;
    // Exactly what was asked for, and full of NaN.
    std::memset(state.shared.emplace_back(new char[shared_bytes]).get(), 0xFF, shared_bytes);
  }
  for (unsigned i = 0; i < size * threads; ++i) {
    Fiber& next = fiber(i);
    next.thread = i % threads, next.rank = i / threads, next.exchanges = 0;
    ready.push(&next);
  }
  cluster = &state;
  release(&launched);
  suspend();
  acquire(&ended);
  for (const Mailbox& mailbox : state.mailboxes) {
    if (mailbox.arrivals == 0 && mailbox.bytes != 0) std::abort();  // Nobody waited for them.
  }
  if (state.finished != size * threads) {
    std::fprintf(stderr, "emulation: deadlock, as some threads never reach a barrier\n");
    std::abort();
  }
}

Warp& own_warp() { return cluster->warps[(current->rank * blockDim.x + current->thread) / 32]; }

unsigned cluster_size(const cudaLaunchConfig_t& config) {
  return config.numAttrs ? config.attrs->val.clusterDim.x : 1;
}

bool is_valid(const cudaLaunchConfig_t& config, const void* kernel) {
  int major;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  const unsigned size = cluster_size(config);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t allowed = allowed_shared_bytes.try_emplace(kernel, 48 * 1024).first->second;
  return config.dynamicSmemBytes <= allowed && (!config.numAttrs || major >= 9) &&
         size <= (allowed_large_clusters[kernel] ? 16 : 8) && grid.x > 0 && grid.x % size == 0 &&
         grid.y <= 65535 && block.x > 0 && block.x % 32 == 0 && block.x <= 1024;
}

}  // namespace

void sync_warp() { wait_at(own_warp().barrier, true); }

void sync_block() { wait_at(cluster->blocks[current->rank], true); }

void sync_cluster() { wait_at(cluster->all, true); }

char* shared_memory(int rank) { return cluster->shared.at(rank < 0 ? current->rank : rank).get(); }

const Offer* exchange(const Offer& offer) {
  Warp& warp = own_warp();
  Offer* offers = warp.offers[current->exchanges++ % 2];
  offers[current->thread % 32] = offer;
  wait_at(warp.barrier, false);
  return offers;
}

void open_mailbox(uint64_t* mailbox) { *mailbox = cluster->open_mailboxes++; }

void count_mail(uint64_t* mailbox, int arrivals, int bytes) {
  if (*mailbox >= cluster->open_mailboxes) std::abort();
  Mailbox& own = cluster->mailboxes[*mailbox];
  release(own.phases.tokens + own.phases.generation % 2);
  own.arrivals += arrivals, own.bytes += bytes;
  if (own.arrivals > 1) std::abort();
  if (own.arrivals == 0 || own.bytes != 0) return;
  own.arrivals = 0;
  ++own.phases.generation;
  if (own.phases.waiting.size) own.phases.waiting.move_before(ready);
}

void await_mail(uint64_t* mailbox, uint32_t phase) {
  Barrier& phases = cluster->mailboxes[*mailbox].phases;
  while (phases.generation % 2 == phase) {
    phases.waiting.push(current);
    suspend();
  }
  acquire(phases.tokens + phase);
}

cudaError_t allow(const void* kernel, cudaFuncAttribute name, int value) {
  int most;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  if (value > most) return cudaErrorInvalidValue;
  const std::lock_guard lock(device);
  const bool of_memory = name == cudaFuncAttributeMaxDynamicSharedMemorySize;
  (of_memory ? allowed_shared_bytes : allowed_large_clusters)[kernel] = value;
  return cudaSuccess;
}

cudaError_t count_clusters(int* count, const cudaLaunchConfig_t& config, const void* kernel) {
  const std::lock_guard lock(device);
  if (!config.numAttrs || !is_valid(config, kernel)) return cudaErrorInvalidValue;
  int processors;
  cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0);
  const int size = cluster_size(config);
  *count = processors / kGpcSize * (kGpcSize / size) + processors % kGpcSize / size;
  return cudaSuccess;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> call) {
  const std::lock_guard lock(device);
  if (!is_valid(config, kernel)) return cudaErrorInvalidValue;
  if (skipped_launches >= 0) return ++skipped_launches, cudaSuccess;
  const unsigned size = cluster_size(config);
  const dim3 grid = config.gridDim, block = config.blockDim;
  gridDim = grid, blockDim = block, body = &call;
  host.started = true, host.stack_bottom = nullptr;
#if defined(FIBERS_FOR_TSAN)
  host.tsan = __tsan_get_current_fiber();
#endif
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; x += size) run_cluster({x, y}, size, config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

}  // namespace emulation
