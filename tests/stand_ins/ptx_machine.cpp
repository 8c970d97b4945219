// Runs a launch, block by block, and checks its use of memory and barriers.
#include <algorithm>
#include <climits>

#include "ptx.h"

namespace ptx {
namespace {

// A thread's position is that of its next instruction. While it waits, it is the complement of the barrier's.
constexpr int exited = INT_MIN, many = -2;
// Memory that has not been written reads as NaN.
constexpr char poison = -1;

}  // namespace

Block::Block(const Kernel& kernel, const Launch& launch, const Allocations& allocations, Counts& counts)
    : kernel_(kernel),
      launch_(launch),
      allocations_(allocations),
      counts_(counts),
      size_(launch.block[0] * launch.block[1] * launch.block[2]),
      registers_(kernel.registers.size() * size_, ~Bits()),
      local_(kernel.local_bytes * size_, poison),
      uses_(launch.shared_bytes) {
  for (auto [number, value] : kernel.constants) std::fill_n(&registers_[number * size_], size_, value);
  for (unsigned axis = 0, stride = 1; axis < 3; stride *= launch.block[axis++]) {
    for (uint32_t t = 0; t < size_; ++t) {
      set(std::string("%tid.") + "xyz"[axis], t, t / stride % launch.block[axis]);
      set(std::string("%ntid.") + "xyz"[axis], t, launch.block[axis]);
      set(std::string("%nctaid.") + "xyz"[axis], t, launch.grid[axis]);
    }
  }
}

void Block::set(const std::string& name, uint32_t thread, Bits value) {
  if (auto found = kernel_.registers.find(name); found != kernel_.registers.end())
    registers_[found->second * size_ + thread] = value;
}

char* Block::locate_shared(Bits address, unsigned bytes, int thread, bool writes) {
  if (address + bytes > shared_.size()) throw Fault("an access outside shared memory");
  Use& use = uses_[address];
  if (use.epoch != epoch_) use = {epoch_};
  if ((use.writer != -1 && use.writer != thread) || (writes && use.reader != -1 && use.reader != thread))
    throw Fault("a race in shared memory: no barrier lies between two threads' accesses");
  if (writes) use.writer = thread;
  if (!writes) use.reader = use.reader == -1 || use.reader == thread ? thread : many;
  return &shared_[address];
}

char* Block::locate(Space space, Bits address, unsigned bytes, uint32_t thread, bool writes) {
  if (address & (bytes - 1)) throw Fault("a misaligned access");
  if (space == Space::parameter) return static_cast<char*>(launch_.parameters[address / 8]) + address % 8;
  if (space == Space::shared) return locate_shared(uint32_t(address), bytes, thread, writes);
  if (space == Space::local) return &local_.at(thread * kernel_.local_bytes + uint32_t(address));
  if (address < start_ || address >= end_) {
    auto after = allocations_.upper_bound(address);
    if (after != allocations_.begin()) start_ = std::prev(after)->first, end_ = start_ + std::prev(after)->second;
  }
  if (address < start_ || address >= end_ || bytes > end_ - address) throw Fault("an access outside every allocation");
  counts_.sectors += thread % 32 == 0 || address / 32 != sector_;
  sector_ = address / 32;
  return reinterpret_cast<char*>(address);
}

// Runs threads that are at one position, until they may part or meet others.
void Block::advance(const Threads& threads, int& position, uint64_t& steps) {
  for (;; ++position) {
    const Instruction& in = kernel_.code[position];
    ++steps;
    if (in.guard >= 0) {
      guarded_.clear();
      for (uint32_t t : threads)
        if ((registers_[in.guard * size_ + t] & 1) != in.negated) guarded_.push_back(t);
    }
    const Threads& active = in.guard >= 0 ? guarded_ : threads;
    if (in.flow == Flow::next) in.action(*this, in, active);
    if (in.flow == Flow::next && !kernel_.code[position + 1].is_target) continue;
    for (uint32_t t : threads) positions_[t] = position + 1;
    if (in.flow == Flow::next) return;
    int destination = in.flow == Flow::branch ? in.target : in.flow == Flow::barrier ? ~position : exited;
    for (uint32_t t : active) positions_[t] = destination;
    return;
  }
}

uint64_t Block::run(const unsigned place[3]) {
  for (int axis = 0; axis < 3; ++axis)
    if (auto found = kernel_.registers.find(std::string("%ctaid.") + "xyz"[axis]); found != kernel_.registers.end())
      std::fill_n(&registers_[found->second * size_], size_, place[axis]);
  shared_.assign(launch_.shared_bytes, poison);
  positions_.assign(size_, 0);
  ++epoch_;
  Threads threads;
  uint64_t steps = 0;
  int position = 0;
  try {
    while (true) {
      // Those that lag go first, so that threads which have parted meet again.
      unsigned least = UINT_MAX;
      for (int found : positions_) least = std::min<unsigned>(least, found);
      position = least;
      threads.clear();
      for (uint32_t t = 0; t < size_; ++t)
        if (positions_[t] == position) threads.push_back(t);
      if (position >= 0) {
        advance(threads, position, steps);
        continue;
      }
      if (threads.size() < size_) {
        position = ~*std::max_element(positions_.begin(), positions_.end());
        throw Fault("a barrier that not all threads reach");
      }
      if (position == exited) return steps;
      positions_.assign(size_, ~position + 1);
      ++epoch_;
    }
  } catch (const Fault& fault) {
    throw Fault(kernel_.name + ": " + fault.what() + ", at " + kernel_.code[position].text);
  }
}

void run(const Kernel& kernel, const Launch& launch, const Allocations& allocations, Counts& counts) {
  Block block(kernel, launch, allocations, counts);
  const unsigned* grid = launch.grid;
  uint64_t depth = 0;
  // Backwards, since a kernel that counts on an order most likely counts on the forward one.
  for (uint64_t number = uint64_t(grid[0]) * grid[1] * grid[2]; number--; ++counts.workgroups) {
    unsigned place[] = {unsigned(number % grid[0]), unsigned(number / grid[0] % grid[1]),
                        unsigned(number / grid[0] / grid[1])};
    uint64_t steps = block.run(place);
    counts.steps += steps;
    depth = std::max(depth, steps);
  }
  ++counts.launches;
  counts.depth += depth;
  counts.shared_bytes = std::max<uint64_t>(counts.shared_bytes, launch.shared_bytes);
}

}  // namespace ptx
