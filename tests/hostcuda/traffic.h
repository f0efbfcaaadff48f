// A model of the bytes that would pass between a card's multiprocessors and its L2. traffic.py gives its rules.
#pragma once
#include <algorithm>
#include <array>
#include <list>
#include <unordered_map>
#include <vector>

#include "thread.h"

const u64 SECTOR_BYTES = 32, SECTORS_IN_LINE = 4, MULTIPROCESSORS = 132, RESIDENT_WARPS = 16;

using Bytes = std::array<u64, KINDS>;

// The sectors of one line that one instruction of a warp touches.
struct Touch {
  u64 line;
  u8 sectors, kind;
  bool ends_instruction;
};
using Trace = std::vector<Touch>;

// Lanes run one after another here. So between two waits, each lane's nth visit to a site is taken as one instruction.
class Recorder {
 public:
  void begin_lane() { lane++; }

  void note(u32 site, u64 address, u32 bytes, int kind) {
    if (site >= sites.size()) sites.resize(site + 1);
    Site& at = sites[site];
    if (at.round != round) at.round = round, at.instructions.clear();
    if (at.lane != lane) at.lane = lane, at.visits = 0;
    if (at.visits == at.instructions.size()) {
      at.instructions.push_back(instructions.size());
      instructions.push_back({~0ull, u8(kind)});
    }
    u32 number = at.instructions[at.visits++];
    for (u64 sector = address / SECTOR_BYTES; sector * SECTOR_BYTES < address + bytes; sector++)
      if (instructions[number].last_sector != sector) {
        instructions[number].last_sector = sector;
        touched.emplace_back(number, sector);
      }
  }

  // Every lane has reached its next wait, or its end.
  void end_round(Trace& trace) {
    std::sort(touched.begin(), touched.end());
    for (size_t at = 0; at < touched.size(); at++) {
      auto [number, sector] = touched[at];
      u64 line = sector / SECTORS_IN_LINE;
      if (!at || trace.back().ends_instruction || trace.back().line != line)
        trace.push_back({line, 0, instructions[number].kind});
      trace.back().sectors |= 1 << sector % SECTORS_IN_LINE;
      trace.back().ends_instruction = at + 1 == touched.size() || touched[at + 1].first != number;
    }
    touched.clear();
    instructions.clear();
    round++;
  }

 private:
  struct Site { u64 round = 0, lane = 0, visits = 0; std::vector<u32> instructions; };
  struct Instruction { u64 last_sector; u8 kind; };
  u64 round = 1, lane = 0;
  std::vector<Site> sites;
  std::vector<Instruction> instructions;
  std::vector<std::pair<u32, u64>> touched;
};

// Keeps the lines that were used last, each with the sectors that it has been sent.
class L1 {
 public:
  // Returns the sectors that miss.
  u8 load(const Touch& touch, size_t most_lines) {
    auto [place, absent] = places.try_emplace(touch.line);
    if (absent) place->second = lines.insert(lines.begin(), {touch.line, 0});
    lines.splice(lines.begin(), lines, place->second);
    u8 missing = touch.sectors & ~lines.front().sectors;
    lines.front().sectors |= missing;
    if (lines.size() > most_lines) {
      places.erase(lines.back().line);
      lines.pop_back();
    }
    return missing;
  }

 private:
  struct Line { u64 line; u8 sectors; };
  std::list<Line> lines;
  std::unordered_map<u64, std::list<Line>::iterator> places;
};

// One launch. It is given each block's traces in launch order, and replays them as late as it can.
class Traffic {
 public:
  Recorder recorder;

  Traffic(size_t l1_bytes, Bytes& totals) : most_lines(l1_bytes / SECTOR_BYTES / SECTORS_IN_LINE), totals(totals) {}

  void add_block(std::vector<Trace> traces) {
    Multiprocessor& home = multiprocessors[launched++ % MULTIPROCESSORS];
    while (home.blocks.size() >= std::max<size_t>(1, RESIDENT_WARPS / traces.size())) take_turns(home);
    auto& block = home.blocks.emplace_back();
    for (Trace& trace : traces) block.push_back({std::move(trace), 0});
  }

  void finish() {
    for (Multiprocessor& each : multiprocessors)
      while (!each.blocks.empty()) take_turns(each);
  }

 private:
  struct Warp { Trace trace; size_t next; };
  struct Multiprocessor { L1 cache; std::list<std::vector<Warp>> blocks; };

  // Each resident warp runs one instruction, and blocks that have ended leave.
  void take_turns(Multiprocessor& home) {
    for (auto block = home.blocks.begin(); block != home.blocks.end();) {
      bool running = false;
      for (Warp& warp : *block) {
        while (warp.next < warp.trace.size()) {
          const Touch& touch = warp.trace[warp.next++];
          u8 passing = touch.kind == LOAD ? home.cache.load(touch, most_lines) : touch.sectors;
          totals[touch.kind] += SECTOR_BYTES * __builtin_popcount(passing);
          if (touch.ends_instruction) break;
        }
        running |= warp.next < warp.trace.size();
      }
      block = running ? std::next(block) : home.blocks.erase(block);
    }
  }

  size_t most_lines, launched = 0;
  Bytes& totals;
  std::array<Multiprocessor, MULTIPROCESSORS> multiprocessors;
};
