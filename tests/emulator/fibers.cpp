// Runs a kernel on the host: a fiber for each thread, a block at a time.
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "cuda.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Status { OK, OUT_OF_BOUNDS, MISALIGNED, DEADLOCK, TOO_MUCH_SHARED_MEMORY, PARTIAL_MASK };
enum Order { ASCENDING, DESCENDING, SHUFFLED };
// Not a power of two, or the tops of all the stacks would compete for the same few lines of the cache.
const long STACK = (1 << 18) + 1088;

#ifdef __x86_64__
// Twenty times as fast as ucontext, which makes a system call for each switch.
typedef void* Context;
extern "C" __attribute__((visibility("hidden"))) void switch_stack(Context* from, Context* to);
__asm__(
    ".pushsection .text\nswitch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");
static void prepare(Context* context, char* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK);
  top[-2] = (void*)entry;
  *context = top - 8;
}
#else
typedef ucontext_t Context;
static void switch_stack(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, STACK};
  makecontext(context, entry, 0);
}
#endif

struct Barrier { unsigned arrived, generation; };
struct Thread { Context context; bool done; Barrier* barrier; unsigned generation; };
static Thread threads[1024];
static Barrier warp_barriers[32], block_barrier;
static long long posted[32][2][32];
static Context scheduler;
static sigjmp_buf failure;
static void (*body)(const long long*);
static const long long* arguments;
static unsigned long long random_state;

Watch watch;

void note_load(long at) {
  watch.loads[at]++;
  watch.loader[at] = ((long long)blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

static void fail(int status) { siglongjmp(failure, status); }
static void on_signal(int number) { fail(number == SIGSEGV || number == SIGBUS ? OUT_OF_BOUNDS : MISALIGNED); }

// Even the last to arrive gives way, so that threads always leave a barrier in the scheduler's order.
static void wait(Barrier& barrier, unsigned members) {
  Thread& self = threads[threadIdx.x];
  self.barrier = &barrier;
  self.generation = barrier.generation;
  if (++barrier.arrived == members) barrier = {0, barrier.generation + 1};
  switch_stack(&self.context, &scheduler);
}

// Every lane posts a value and gets to see them all.
static const long long* exchange(unsigned mask, const void* value, unsigned long bytes) {
  if (mask != 0xffffffffu) fail(PARTIAL_MASK);
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  long long* slots = posted[threadIdx.x / 32][barrier.generation % 2];
  slots[threadIdx.x % 32] = 0;
  memcpy(&slots[threadIdx.x % 32], value, bytes);
  wait(barrier, 32);
  return slots;
}

void shuffle(unsigned mask, void* value, unsigned long bytes, int lane) {
  memcpy(value, &exchange(mask, value, bytes)[lane % 32], bytes);
}

static void enter() {
  body(arguments);
  threads[threadIdx.x].done = true;
  switch_stack(&threads[threadIdx.x].context, &scheduler);
}

static unsigned long long draw(unsigned long long below) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 20) % below;
}

// Visits 0 to count - 1 once each.
struct Sequence {
  unsigned long long count, start = 0, stride = 1;
  Sequence(unsigned long long count, int order) : count(count) {
    if (order == DESCENDING) start = stride = count - 1;
    if (order == SHUFFLED) start = draw(count), stride = 2147483659ull % count;  // A prime.
  }
  unsigned long long operator[](unsigned long long at) const { return (start + at * stride) % count; }
};

static void run_block(char* stacks, char* const* shared, int order) {
  memset(shared[0], 0xff, shared[1] - shared[0]);
  memset(warp_barriers, 0, sizeof warp_barriers);
  block_barrier = {};
  for (unsigned at = 0; at < blockDim.x; at++) {
    threads[at].done = false;
    threads[at].barrier = nullptr;
    prepare(&threads[at].context, stacks + at * STACK, enter);
  }
  const Sequence sequence(blockDim.x, order);
  unsigned turns[1024];
  for (unsigned at = 0; at < blockDim.x; at++) turns[at] = sequence[at];
  for (unsigned running = blockDim.x; running;) {
    bool ready[1024], any = false;
    for (unsigned at = 0; at < blockDim.x; at++) {
      const Thread& thread = threads[at];
      any |= ready[at] = !thread.done && !(thread.barrier && thread.barrier->generation == thread.generation);
    }
    if (!any) fail(DEADLOCK);
    for (unsigned at = 0; at < blockDim.x; at++) {
      threadIdx = {turns[at], 0, 0};
      if (!ready[threadIdx.x]) continue;
      switch_stack(&scheduler, &threads[threadIdx.x].context);
      running -= threads[threadIdx.x].done;
    }
  }
}

}  // namespace emulator

extern "C" int emulator_launch(void (*body)(const long long*), char* const* shared, const long long* arguments,
                               unsigned grid_x, unsigned grid_y, unsigned block, int order,
                               const emulator::Watch* watch) {
  using namespace emulator;
  if (shared[1] - shared[0] > 48 << 10) return TOO_MUCH_SHARED_MEMORY;
  emulator::body = body, emulator::arguments = arguments, emulator::watch = *watch;
  gridDim = {grid_x, grid_y, 1}, blockDim = {block, 1, 1};
  // Kept from launch to launch, which saves a page fault for each thread.
  static char* stacks = (char*)mmap(nullptr, 1024 * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  struct sigaction action = {}, previous[4];
  action.sa_handler = on_signal;
  for (int at = 0; at < 4; at++) sigaction(signals[at], &action, &previous[at]);
  const int status = sigsetjmp(failure, 1);
  if (status == OK) {
    const Sequence sequence((unsigned long long)grid_x * grid_y, order);
    for (unsigned long long at = 0; at < sequence.count; at++) {
      blockIdx = {(unsigned)(sequence[at] % grid_x), (unsigned)(sequence[at] / grid_x), 0};
      run_block(stacks, shared, order);
    }
  }
  for (int at = 0; at < 4; at++) sigaction(signals[at], &previous[at], nullptr);
  return status;
}

void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }
void __syncwarp() { emulator::wait(emulator::warp_barriers[threadIdx.x / 32], 32); }
unsigned __match_any_sync(unsigned mask, int value) {
  const long long* values = emulator::exchange(mask, &value, sizeof value);
  unsigned alike = 0;
  for (int lane = 0; lane < 32; lane++) alike |= (unsigned)(values[lane] == values[threadIdx.x % 32]) << lane;
  return alike;
}
