#include "ring.h"

#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <csignal>
#include <memory>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace eager_iree {
namespace {

constexpr int kSoftPause = 1;
constexpr size_t kScratchAlignment = 64;

// Spins at first, then gives the core to whoever wants it.
class Backoff {
 public:
  void wait() {
    if (++turns_ == kSpins) since_ = Clock::now();
    if (turns_ >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
  bool is_long() const { return turns_ >= kSpins && Clock::now() - since_ > std::chrono::microseconds(500); }
  void reset() { turns_ = 0; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kSpins = 512;
  int64_t turns_ = 0;
  Clock::time_point since_;
};

// Treats subnormal numbers as the launching thread did, and then as before.
class FloatMode {
 public:
  explicit FloatMode(bool flush) : flush_(flush), differs_(flush != flushes_subnormals()) {
    if (differs_) set(flush_);
  }
  ~FloatMode() {
    if (differs_) set(!flush_);
  }

 private:
  static void set(bool flush) {
#if defined(__x86_64__)
    constexpr unsigned kBits = _MM_FLUSH_ZERO_MASK | _MM_DENORMALS_ZERO_MASK;
    _mm_setcsr((_mm_getcsr() & ~kBits) | (flush ? kBits : 0));
#elif defined(__aarch64__)
    // IREE's threads also flush float16, which PyTorch never asks for.
    constexpr unsigned kFlushToZero = 1 << 24, kFlushHalves = 1 << 19;
    std::fenv_t environment;
    std::fegetenv(&environment);
    environment.__fpcr = (environment.__fpcr & ~(kFlushToZero | kFlushHalves)) | (flush ? kFlushToZero : 0);
    std::fesetenv(&environment);
#endif
  }
  bool flush_, differs_;
};

void* scratch(size_t bytes) {
  struct alignas(kScratchAlignment) Line {
    char bytes[kScratchAlignment];
  };
  thread_local std::unique_ptr<Line[]> lines;
  if (!lines) lines.reset(new Line[bytes / kScratchAlignment]);
  return lines.get();
}

}  // namespace

void Ring::configure(size_t scratch_bytes, Pause pause_openmp) {
  scratch_bytes_ = scratch_bytes;
  pause_openmp_ = pause_openmp;
}

void Ring::run_tile(abi::Kernel kernel, std::span<void* const> bindings, uint32_t tile, uint32_t tiles) const {
  abi::DispatchState dispatch;
  dispatch.workgroup_count_x = tiles;
  dispatch.binding_count = bindings.size();
  dispatch.binding_ptrs = bindings.data();
  abi::WorkgroupState workgroup;
  workgroup.workgroup_id_x = tile;
  workgroup.local_memory = scratch(scratch_bytes_);
  workgroup.local_memory_size = scratch_bytes_;
  kernel(nullptr, &dispatch, &workgroup);
}

void Ring::run_here(abi::Kernel kernel, std::span<void* const> bindings) const { run_tile(kernel, bindings, 0, 1); }

uint64_t Ring::append(Dispatch dispatch, std::span<void* const> storages, std::span<const uint64_t> words) {
  const uint64_t launch = written();
  if (launch - done() == kSlots) help_until(launch - kSlots + 1);
  const uint32_t threads = std::min({dispatch.threads, dispatch.tiles, kMaxThreads});
  Slot& slot = slots_[launch % kSlots];
  slot.kernel = dispatch.kernel;
  slot.flushes = flushes_subnormals();
  slot.words.assign(words.begin(), words.end());
  slot.bindings.assign(storages.begin(), storages.end());
  slot.bindings.push_back(slot.words.data());
  slot.tiles = std::min(dispatch.tiles, (1u << kTileBits) - 1);
  slot.threads = threads;
  written_ = launch + 1;
  if (threads > 1) wake(threads);
  return launch + 1;
}

void Ring::wake(uint32_t threads) {
  if (pause_openmp_) pause_openmp_(kSoftPause);
  if (workers_ < threads - 1) {
    // Signals are for the program's own threads, and a new thread inherits its mask.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; workers_ < threads - 1; ++workers_) std::thread(&Ring::work, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // The threads that there are take the missing ones' tiles.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  for (uint32_t me = 1; me < threads; ++me) {
    if (lanes_[me].asleep && lanes_[me].asleep.exchange(0)) lanes_[me].asleep.notify_one();
  }
}

// Runs what tiles of a launch this thread can get. False if the launch has no use for it.
bool Ring::join(uint64_t launch, uint32_t me) {
  const Slot& slot = slots_[launch % kSlots];
  const uint64_t tiles = slot.tiles, threads = slot.threads;
  if (done_ != launch) return true;  // Those numbers may be a later launch's.
  if (me >= std::max<uint64_t>(threads, 2)) return false;
  const uint64_t untouched = launch << kTileBits;
  uint32_t finished = 0;
  for (uint64_t turn = 0; turn < threads; ++turn) {
    const uint64_t owner = (me + turn) % threads, start = tiles * owner / threads, stop = tiles * (owner + 1) / threads;
    std::atomic<uint64_t>& claims = lanes_[owner].claims;
    for (uint64_t seen = claims;;) {
      const uint64_t taken = std::max(seen, untouched) - untouched;
      if (start + taken >= stop) break;
      if (!claims.compare_exchange_weak(seen, untouched + taken + 1)) continue;
      // The launch cannot end before this tile is counted, so its slot stays as it is.
      FloatMode mode(slot.flushes);
      run_tile(slot.kernel, slot.bindings, start + taken, tiles);
      ++finished;
      seen = claims;
    }
  }
  if (finished && finished_tiles_.fetch_add(finished) + finished == tiles) {
    finished_tiles_ = 0;
    done_ = launch + 1;
  }
  return true;
}

void Ring::help_until(uint64_t count) {
  for (uint64_t launch; (launch = done()) < count;) {
    join(launch, 0);
    for (Backoff backoff; done() == launch;) backoff.wait();
  }
}

void Ring::work(uint32_t me) {
  pthread_setname_np(pthread_self(), "eager_iree");
  Backoff backoff;
  for (;;) {
    const uint64_t launch = done();
    if (launch < written() && join(launch, me)) {
      for (backoff.reset(); done() == launch;) backoff.wait();
      backoff.reset();
    } else if (backoff.is_long()) {
      const uint64_t known = written();
      lanes_[me].asleep = 1;
      if (written() == known && (launch == known || me > 1)) lanes_[me].asleep.wait(1);
      lanes_[me].asleep = 0;
      backoff.reset();
    } else {
      backoff.wait();
    }
  }
}

uint32_t Ring::awake_workers() const {
  return std::count_if(&lanes_[1], &lanes_[1] + workers_, [](const Lane& lane) { return !lane.asleep; });
}

void Ring::forget_workers() {
  for (Lane& lane : lanes_) lane.asleep = 0;
  workers_ = 0;
  pause_openmp_ = nullptr;  // It would wait for ever for threads that only the parent has.
}

Ring& ring() {
  static Ring* instance = [] {
    // The forking thread holds the GIL, so nothing is appended between this and the fork.
    pthread_atfork([] { ring().help_until(ring().written()); }, nullptr, [] { ring().forget_workers(); });
    return new Ring();
  }();
  return *instance;
}

}  // namespace eager_iree
