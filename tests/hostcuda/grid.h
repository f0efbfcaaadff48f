// Runs a translated kernel's grid, a block at a time.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <string>
#include <vector>

#include "thread.h"
#include "traffic.h"

// Every kernel of a module has its own part of this, so it is far more than one block may use.
const size_t SHARED_BYTES = 16 << 20;

// One launch. It returns false if a thread fails. Only one runs at a time.
class Grid {
 public:
  // `values` are the bytes of each argument. `traffic` is null unless it is being modelled.
  Grid(const Kernel* kernel, std::vector<std::string>& values, Traffic* traffic) : kernel(kernel), traffic(traffic) {
    for (auto& value : values) arguments.push_back(value.data());
  }

  bool run(Dim grid, Dim block) {
    u64 posted[32];
    running = this;
    threads.resize(block.x * block.y * block.z);
    frames.resize(std::max(frames.size(), threads.size() * kernel->frame_bytes));
    for (u64 number = 0; number < u64(grid.x) * grid.y * grid.z; number++) {
      for (size_t at = 0; at < threads.size(); at++)
        threads[at] = {place(at, block), block, place(number, grid), grid, int(at % 32), READY,
                       nullptr, frames.data() + at * kernel->frame_bytes, posted, shared, access};
      if (!run_block()) return false;
    }
    if (traffic) traffic->finish();
    return true;
  }

 private:
  bool run_block() {
    std::vector<Trace> traces((threads.size() + 31) / 32);
    do {
      for (size_t warp = 0; warp < traces.size(); warp++)
        if (!run_warp(32 * warp, std::min(32 * warp + 32, threads.size()), traces[warp])) return false;
    } while (std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return thread.state == AT_BLOCK; }));
    if (traffic) traffic->add_block(std::move(traces));
    return true;
  }

  // Its lanes go in lockstep from one exchange to the next, until each has ended or reached the block's barrier.
  bool run_warp(size_t first, size_t end, Trace& trace) {
    bool exchanging = true;
    for (int released = AT_BLOCK; exchanging; released = AT_WARP) {
      exchanging = false;
      for (size_t at = first; at < end; at++) {
        Thread& thread = threads[at];
        if (thread.state > released) continue;
        if (traffic) traffic->recorder.begin_lane();
        thread.state = kernel->step(&thread, arguments.data());
        if (thread.state == FAULT) return false;
        exchanging |= thread.state == AT_WARP;
      }
      if (traffic) traffic->recorder.end_round(trace);
    }
    return true;
  }

  // An instruction that names no space may reach shared or local memory too.
  static void access(u32 site, u64 address, u32 bytes, int kind) {
    bool global = address - shared >= SHARED_BYTES && address - u64(frames.data()) >= frames.size();
    if (global && running->traffic) running->traffic->recorder.note(site, address, bytes, kind);
  }

  static Dim place(u64 at, Dim in) { return {u32(at % in.x), u32(at / in.x % in.y), u32(at / in.x / in.y)}; }

  // PTX holds shared addresses in 32 bits.
  static inline const u64 shared =
      u64(mmap(0, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0));
  static inline auto& frames = *new std::vector<char>;
  static inline Grid* running;
  const Kernel* kernel;
  Traffic* traffic;
  std::vector<void*> arguments;
  std::vector<Thread> threads;
};
