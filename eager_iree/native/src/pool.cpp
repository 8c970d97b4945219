#include "pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "ring.h"

namespace eager_iree {
namespace {

constexpr size_t kCacheLine = 64, kPage = 4096, kHugePages = 4 << 20, kImpossible = size_t{1} << 60;

// Rounds up to one of eight sizes per power of two.
size_t size_class(size_t nbytes) {
  if (nbytes <= kCacheLine) return kCacheLine;
  const size_t grain = std::max(kCacheLine, size_t{1} << (std::bit_width(nbytes - 1) - 4));
  return (nbytes + grain - 1) & ~(grain - 1);
}

void release_capsule(PyObject* capsule) {
  Block* block = block_in(capsule);
  if (!block->owner) return pool().give_back(block);
  ring().help_until(block->last_use);
  delete block;
}

py::object capsule_of(Block* block) { return owned(PyCapsule_New(block, nullptr, release_capsule)); }

void destroy(Block* block) {
  ring().help_until(block->last_use);
  std::free(block->address);
  delete block;
}

}  // namespace

Block* block_in(PyObject* capsule) {
  if (!PyCapsule_CheckExact(capsule) || PyCapsule_GetDestructor(capsule) != release_capsule) return nullptr;
  return static_cast<Block*>(PyCapsule_GetPointer(capsule, nullptr));
}

py::object foreign_block(uintptr_t address, py::object owner) {
  return capsule_of(new Block{reinterpret_cast<char*>(address), 0, 0, std::move(owner)});
}

void wait_for_launches(uint64_t count) {
  if (ring().done() < count) without_gil([count] { ring().help_until(count); });
}

py::object Pool::take(size_t nbytes, bool for_host) {
  if (nbytes >= kImpossible) return {};
  const size_t size = size_class(nbytes);
  Block* block = reuse(size, for_host);
  if (!block) {
    const size_t peak = std::max(peak_, used_ + size);
    trim(peak + std::min<size_t>(peak * limits.slack, swing_) + limits.slack_bytes - used_ - size);
    block = create(size);
  }
  if (!block && idle_) {
    trim(0);
    block = create(size);
  }
  if (!block) return {};
  used_ += block->size;
  peak_ = std::max(peak_, used_);
  if (for_host) ring().help_until(block->last_use);
  return capsule_of(block);
}

Block* Pool::reuse(size_t size, bool for_host) {
  const bool large = size >= limits.large;
  for (size_t tries = large ? limits.larger_classes + 1 : 1; tries--; size = size_class(size + 1)) {
    auto found = classes_.find(size);
    if (found == classes_.end() || found->second.free.empty()) continue;
    std::vector<Block*>& free = found->second.free;
    if (for_host && free.back()->last_use > ring().done()) {
      std::swap(free.front(), free.back());
      // A new small block costs less than waiting for launches.
      if (!large && free.back()->last_use > ring().done()) return nullptr;
    }
    Block* block = free.back();
    free.pop_back();
    idle_ -= size;
    return block;
  }
  return nullptr;
}

Block* Pool::create(size_t size) {
  void* address = std::aligned_alloc(kCacheLine, size);
  if (!address) return nullptr;
#ifdef MADV_HUGEPAGE
  if (size >= kHugePages) {
    void* first_page = address;
    size_t room = size;
    if (std::align(kPage, kPage, first_page, room)) madvise(first_page, room, MADV_HUGEPAGE);
  }
#endif
  return new Block{static_cast<char*>(address), size};
}

void Pool::give_back(Block* block) {
  used_ -= block->size;
  swing_ = std::max(swing_, peak_ - used_);
  if (idle_ + block->size > limits.max_idle) return destroy(block);
  idle_ += block->size;
  SizeClass& size_class = classes_[block->size];
  size_class.free.push_back(block);
  size_class.last_return = ++returns_;
}

void Pool::trim(size_t limit) {
  while (idle_ > limit) {
    auto oldest = std::ranges::min_element(classes_, {}, [](auto& entry) { return entry.second.last_return; });
    std::vector<Block*>& free = oldest->second.free;
    for (; idle_ > limit && !free.empty(); free.pop_back()) {
      idle_ -= free.back()->size;
      destroy(free.back());
    }
    if (free.empty()) classes_.erase(oldest);
  }
}

Pool& pool() {
  static auto* instance = new Pool;
  return *instance;
}

}  // namespace eager_iree
