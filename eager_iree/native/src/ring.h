// The CPU's launches, which run in order on worker threads while the program goes on.
//
// A launch is cut into tiles. Each thread starts on a range of tiles of its own, which keeps its data in its cache
// from op to op, and then takes what is left of the others'. So a thread that comes late costs nothing, and nothing
// depends on a worker: a caller that needs a result runs tiles too.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "abi.h"

namespace eager_iree {

struct Dispatch {
  abi::Kernel kernel;
  uint32_t tiles, threads;
};

// Whether this thread has been told to take subnormal numbers for zero.
inline bool flushes_subnormals() {
  volatile double least = std::numeric_limits<double>::denorm_min();
  return least == 0;
}

class Ring {
 public:
  static constexpr uint32_t kMaxThreads = 256;
  using Pause = int (*)(int);

  // `pause_openmp`, if there is one, stops PyTorch's idle threads from spinning on the workers' cores.
  void configure(size_t scratch_bytes, Pause pause_openmp);

  // Runs a launch of one tile on this thread, outside the ring. The last binding is the launch's words.
  void run_here(abi::Kernel kernel, std::span<void* const> bindings) const;

  // Copies a launch into the ring, and gives how many launches there have then been. One thread at a time.
  uint64_t append(Dispatch dispatch, std::span<void* const> storages, std::span<const uint64_t> words);

  // Runs tiles on this thread until `count` launches are complete.
  void help_until(uint64_t count);

  uint64_t written() const { return written_.load(); }
  uint64_t done() const { return done_.load(std::memory_order_acquire); }
  bool idle() const { return done() == written(); }
  // A caller that is this far ahead should help before it goes on.
  bool crowded() const { return written() - done() > kSlots / 2; }
  uint64_t uncrowded() const { return written() - kSlots / 4; }
  uint32_t awake_workers() const;

  // In a forked child, which has none of the parent's threads.
  void forget_workers();

 private:
  static constexpr uint64_t kSlots = 256;
  static constexpr int kTileBits = 20;

  struct alignas(64) Slot {
    // A late thread may read these two while the slot is being filled again.
    std::atomic<uint32_t> tiles, threads;
    abi::Kernel kernel;
    bool flushes;
    std::vector<void*> bindings;
    std::vector<uint64_t> words;
  };
  struct alignas(64) Lane {
    // The number of the last launch in which tiles of this thread's range were taken, and how many were.
    std::atomic<uint64_t> claims;
    std::atomic<int> asleep;
  };

  void run_tile(abi::Kernel kernel, std::span<void* const> bindings, uint32_t tile, uint32_t tiles) const;
  bool join(uint64_t launch, uint32_t me);
  void work(uint32_t me);
  void wake(uint32_t threads);

  alignas(64) std::atomic<uint64_t> written_;
  alignas(64) std::atomic<uint64_t> done_;
  alignas(64) std::atomic<uint32_t> finished_tiles_;
  std::array<Slot, kSlots> slots_;
  std::array<Lane, kMaxThreads> lanes_;
  uint32_t workers_ = 0;
  size_t scratch_bytes_ = 0;
  Pause pause_openmp_ = nullptr;
};

Ring& ring();

}  // namespace eager_iree
