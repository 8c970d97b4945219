// An interpreter for the PTX that IREE emits. It runs one instruction at a time for all the threads of a block that
// have reached it, and stops at what a GPU would fault on or leave undefined.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace ptx {

using Bits = uint64_t;

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Counts {
  uint64_t launches, workgroups;
  uint64_t steps;         // Instructions that blocks issued.
  uint64_t depth;         // The same, for only the longest block of each launch: the time on an endless GPU.
  uint64_t sectors;       // 32-byte requests to global memory, after neighbouring threads have merged theirs.
  uint64_t shared_bytes;  // The most that a launch asked for.
  uint64_t bytes_in_use;
  uint64_t misuses;  // Calls that failed for want of a current context.
};

class Block;
struct Instruction;
using Threads = std::vector<uint32_t>;
using Action = void (*)(Block&, const Instruction&, const Threads&);

enum class Flow { next, branch, barrier, exit };
enum class Space { global, shared, local, parameter };

struct Instruction {
  std::string text;
  Flow flow = Flow::next;
  Action action = nullptr;
  std::vector<int> operands;  // Registers, with vectors flattened. An address is a base and an offset.
  int guard = -1;
  bool negated = false, is_target = false;
  int target = 0;
  int mode = 0;  // What the action needs of the modifiers.
  Space space = Space::global;
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::map<std::string, int> registers;
  std::map<int, Bits> constants;  // Literals and addresses of symbols are registers too.
  int local_bytes = 0;
  unsigned allowed_shared_bytes = 48 << 10;
};

using Module = std::map<std::string, Kernel>;
// The start and the size of all that kernels may address.
using Allocations = std::map<Bits, size_t>;

struct Launch {
  unsigned grid[3], block[3], shared_bytes;
  void** parameters;
};

Module parse(const std::string& text);
// Sets the instruction's action from the parts of its name, such as {"mul", "wide", "s32"}.
void decode(Instruction&, const std::vector<std::string>& name);
void run(const Kernel&, const Launch&, const Allocations&, Counts&);

class Block {
 public:
  Block(const Kernel&, const Launch&, const Allocations&, Counts&);
  // Returns the number of instructions that it issued.
  uint64_t run(const unsigned position[3]);
  Bits* operand(const Instruction& instruction, int i) { return &registers_[instruction.operands[i] * size_]; }
  char* locate(Space, Bits address, unsigned bytes, uint32_t thread, bool writes);

 private:
  // Who has touched a byte of shared memory since the last barrier.
  struct Use {
    uint64_t epoch = 0;
    int writer = -1, reader = -1;
  };

  void set(const std::string& name, uint32_t thread, Bits value);
  void advance(const Threads&, int& position, uint64_t& steps);
  char* locate_shared(Bits address, unsigned bytes, int thread, bool writes);

  const Kernel& kernel_;
  const Launch& launch_;
  const Allocations& allocations_;
  Counts& counts_;
  uint32_t size_;
  std::vector<Bits> registers_;
  std::vector<int> positions_;
  std::vector<char> shared_, local_;
  std::vector<Use> uses_;
  Threads guarded_;
  uint64_t epoch_ = 0;
  Bits start_ = 0, end_ = 0, sector_ = 0;
};

}  // namespace ptx
