// Runs a translated kernel's grid, a block at a time.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <vector>

#include "thread.h"

// Every kernel of a module has its own part of this, so it is far more than one block may use.
const size_t SHARED_BYTES = 16 << 20;

// Runs a warp's lanes in lockstep, from one exchange to the next, until each has ended or reached the block's barrier.
inline bool run_warp(const Kernel* kernel, Thread* first, Thread* end, void** arguments) {
  bool exchanging = true;
  for (int released = AT_BLOCK; exchanging; released = AT_WARP) {
    exchanging = false;
    for (Thread* thread = first; thread < end; thread++) {
      if (thread->state > released) continue;
      thread->state = kernel->step(thread, arguments);
      if (thread->state == FAULT) return false;
      exchanging |= thread->state == AT_WARP;
    }
  }
  return true;
}

inline bool run_block(const Kernel* kernel, std::vector<Thread>& threads, void** arguments) {
  Thread *begin = threads.data(), *end = begin + threads.size();
  do {
    for (Thread* first = begin; first < end; first += 32)
      if (!run_warp(kernel, first, std::min(first + 32, end), arguments)) return false;
  } while (std::any_of(begin, end, [](const Thread& thread) { return thread.state == AT_BLOCK; }));
  return true;
}

inline Dim place(u64 at, Dim in) { return {u32(at % in.x), u32(at / in.x % in.y), u32(at / in.x / in.y)}; }

// `values` are the bytes of each argument. It returns false if a thread fails. One grid runs at a time.
inline bool run_grid(const Kernel* kernel, Dim grid, Dim block, std::vector<std::string> values) {
  // PTX holds shared addresses in 32 bits.
  static void* shared = mmap(0, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
  static auto& frames = *new std::vector<char>;
  std::vector<void*> arguments;
  for (auto& value : values) arguments.push_back(value.data());
  std::vector<Thread> threads(block.x * block.y * block.z);
  frames.resize(std::max(frames.size(), threads.size() * kernel->frame_bytes));
  u64 posted[32];
  for (u64 number = 0; number < u64(grid.x) * grid.y * grid.z; number++) {
    for (size_t at = 0; at < threads.size(); at++)
      threads[at] = {place(at, block), block, place(number, grid), grid, int(at % 32), READY,
                     nullptr, frames.data() + at * kernel->frame_bytes, posted, u64(shared)};
    if (!run_block(kernel, threads, arguments.data())) return false;
  }
  return true;
}
