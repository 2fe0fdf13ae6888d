// Runs the blocks of a launch, on several threads where that cannot change the outcome.
#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <optional>

#include "cpu/block.h"
#include "cpu/rounding.h"
#include "cpu/watchdog.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr double kSecondsAlone = 2e-4;  // shorter launches are not worth waking other threads
constexpr uint64_t kChunksPerThread = 16;
// A block that runs alone is more likely to be checking a flag as it works than to be waiting.
constexpr uint64_t kPatienceAlone = 1 << 15, kPatience = 64;
// More than any GPU keeps resident.
constexpr size_t kMaxResidentThreads = 1 << 19, kMaxResidentBlocks = 8192;

// Consecutive blocks of one example. Chunks are numbered in the order of a serial run.
struct Chunk {
  uint64_t number;
  std::shared_ptr<Memory> memory;
  uint64_t begin, end;
};

// The work that is left. The pool's threads may come to it after the launch has ended.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  Queue(const Launch& launch, const Pool& pool)
      : launch_(launch), pool_(pool), blocks_(launch.Blocks()), examples_(launch.examples) {
    int64_t limit = launch.settings.threads;
    threads_ = launch.program.prints ? 1 : std::max<int64_t>(pool.threads, 1);
    if (limit) threads_ = std::min(threads_, limit);
    chunk_size_ = launch.program.blocks_interact
                      ? blocks_
                      : std::max<uint64_t>(blocks_ / (threads_ * kChunksPerThread), 1);
  }

  void Work();

  // Waits only for threads that hold a chunk, so a busy pool cannot hold the launch up.
  void Finish() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return working_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  class Worker;

  bool Exhausted() const { return next_example_ == examples_ || error_; }

  std::optional<Chunk> Take(uint64_t& number) {
    std::lock_guard lock(mutex_);
    if (Exhausted()) return std::nullopt;
    number = taken_++;
    if (next_block_ == 0) memory_ = launch_.prepare(next_example_);
    Chunk chunk{number, memory_, next_block_, std::min(blocks_, next_block_ + chunk_size_)};
    next_block_ = chunk.end % blocks_;
    next_example_ += next_block_ == 0;
    return chunk;
  }

  void Recruit() {
    if (recruited_.exchange(true)) return;
    for (int64_t i = 1; i < threads_; ++i) {
      pool_.schedule([queue = shared_from_this()] { queue->Work(); });
    }
  }

  const Launch& launch_;
  const Pool& pool_;
  const uint64_t blocks_;
  const int64_t examples_;
  int64_t threads_;
  uint64_t chunk_size_;
  const Stopwatch started_;
  std::atomic<bool> recruited_ = false;
  std::atomic<uint64_t> failed_chunk_ = ~uint64_t{0};

  std::mutex mutex_;
  std::condition_variable idle_;
  int64_t working_ = 0, next_example_ = 0;
  uint64_t next_block_ = 0, taken_ = 0;
  std::shared_ptr<Memory> memory_;
  std::exception_ptr error_;
};

class Queue::Worker {
 public:
  explicit Worker(Queue& queue) : queue_(queue), watchdog_(queue.launch_.settings.timeout) {}

  // One block runs at a time, unless it waits for a later one: then that starts beside it.
  void Run(const Chunk& chunk) {
    chunk_ = chunk.number;
    size_t capacity = std::min(kMaxResidentBlocks, kMaxResidentThreads / queue_.launch_.Threads());
    size_t resident = 0;
    for (uint64_t next = chunk.begin; next < chunk.end || resident;) {
      // Doubling keeps the time of a barrier across the grid linear in its blocks.
      for (size_t goal = std::min(capacity, 2 * resident + 1);
           resident < goal && next < chunk.end;) {
        if (resident == blocks_.size()) {
          blocks_.push_back(std::make_unique<Block>(queue_.launch_, [this] { return Watch(); }));
        }
        blocks_[resident++]->Start(*chunk.memory, next++);
      }
      while (RunResident(resident) && resident) {
      }
    }
  }

 private:
  // Gives each resident block a turn, and returns whether any has ended.
  bool RunResident(size_t& resident) {
    size_t waiting = 0;
    for (size_t i = 0; i < resident; ++i) {
      if (!blocks_[i]->Run(resident == 1 ? kPatienceAlone : kPatience)) {
        std::swap(blocks_[i], blocks_[waiting++]);
        continue;
      }
      watchdog_.Reset();
      if (std::string reason = Watch(); !reason.empty()) blocks_[i]->Fault(0, 0, reason);
    }
    return std::exchange(resident, waiting) > waiting;
  }

  std::string Watch() {
    if (chunk_ > queue_.failed_chunk_) return "an earlier block has failed.";
    if (!queue_.recruited_ && queue_.started_.Seconds() > kSecondsAlone) queue_.Recruit();
    return watchdog_.Check();
  }

  Queue& queue_;
  Watchdog watchdog_;
  uint64_t chunk_ = 0;
  std::vector<std::unique_ptr<Block>> blocks_;
};

void Queue::Work() {
  {
    std::lock_guard lock(mutex_);
    if (Exhausted()) return;
    ++working_;
  }
  uint64_t number = 0;
  try {
    IeeeEnvironment environment;
    Worker worker(*this);
    while (std::optional<Chunk> chunk = Take(number)) worker.Run(*chunk);
  } catch (...) {
    std::lock_guard lock(mutex_);
    if (number < failed_chunk_) {
      failed_chunk_ = number;
      error_ = std::current_exception();
    }
  }
  std::lock_guard lock(mutex_);
  if (--working_ == 0) idle_.notify_all();
}

}  // namespace

void Run(const Launch& launch, const Pool& pool) {
  if (launch.Blocks() == 0) return;
  auto queue = std::make_shared<Queue>(launch, pool);
  queue->Work();
  if (launch.program.prints) std::fflush(stdout);
  queue->Finish();
}

}  // namespace jaxkern::cpu
