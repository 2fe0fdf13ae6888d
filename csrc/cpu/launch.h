// A launch as the interpreter sees it, apart from XLA.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "cpu/memory.h"

namespace jaxkern::cpu {

// What the environment can adjust. docs/cpu.md describes the variables.
struct Settings {
  enum RaceCheck { kOff, kBetweenWarps, kBetweenThreads };

  static Settings FromEnvironment();

  double timeout;   // in seconds of CPU time for one block; zero for none
  int64_t threads;  // zero for all of the pool
  RaceCheck races;
};

struct Launch {
  using Dim3 = std::array<uint32_t, 3>;

  uint32_t Threads() const { return block[0] * block[1] * block[2]; }
  uint64_t Blocks() const { return uint64_t{grid[0]} * grid[1] * grid[2]; }

  const Program& program;
  std::string_view name;
  Dim3 grid, block;
  uint32_t dynamic_shared;
  const std::vector<int64_t>& batch;
  int64_t examples;
  const std::vector<Label>& labels;  // of the program's variables
  Settings settings;
  // Called once for each example, before its first block.
  std::function<std::shared_ptr<Memory>(int64_t example)> prepare;
};

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Runs every block of every example, and throws the fault of the first block that has one.
void Run(const Launch& launch, const Pool& pool);

}  // namespace jaxkern::cpu
