// The CPU device's memory. It follows the policy of `runtime/memory.py`, whose limits it is given.
//
// A block may be handed out again while launches on it are pending, since its next launch comes later in the ring.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "python.h"

namespace eager_iree {

struct Block {
  char* address;
  size_t size;
  // The host may touch the block once this many launches are complete.
  uint64_t last_use = 0;
  // What keeps memory alive that is not the pool's.
  py::object owner = {};
};

// A block is held through a Python capsule, whose end gives it back. Null for anything else.
Block* block_in(PyObject* capsule);
py::object foreign_block(uintptr_t address, py::object owner);

// Runs launches on this thread until `count` are complete, and lets other threads run meanwhile.
void wait_for_launches(uint64_t count);

class Pool {
 public:
  struct Limits {
    size_t large, larger_classes, slack_bytes, max_idle;
    double slack;
  };
  Limits limits{};

  // Null if there is no memory. A block `for_host` has no pending launch.
  py::object take(size_t nbytes, bool for_host = false);
  void give_back(Block* block);
  // Frees idle blocks, least recently used first, until at most `limit` bytes are idle.
  void trim(size_t limit);

  size_t used() const { return used_; }
  size_t idle() const { return idle_; }

 private:
  struct SizeClass {
    std::vector<Block*> free;
    uint64_t last_return = 0;
  };
  Block* reuse(size_t size, bool for_host);
  Block* create(size_t size);

  std::unordered_map<size_t, SizeClass> classes_;
  size_t used_ = 0, idle_ = 0, peak_ = 0, swing_ = 0;
  uint64_t returns_ = 0;
};

Pool& pool();

}  // namespace eager_iree
