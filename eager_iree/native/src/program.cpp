#include "program.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "pool.h"

namespace eager_iree {
namespace {

// A launch on this thread alone is worth releasing the GIL for from this time on.
constexpr double kUnlockedMicroseconds = 40;
// A launch this long gains little from overlapping the program, and would hold the cores against PyTorch's own
// threads if a plain op came next. So the caller sees it to its end.
constexpr double kLongMicroseconds = 8000;

// As `core.dtypes.convert`: integers wrap around, and what is not finite becomes `lowest`.
int64_t as_integer(Number number, int64_t lowest) {
  if (number.kind != Number::kFloat) return number.integer;
  if (!std::isfinite(number.real)) return lowest;
  const auto magnitude = static_cast<uint64_t>(std::fmod(std::fabs(number.real), 0x1p64));
  return static_cast<int64_t>(number.real < 0 ? -magnitude : magnitude);
}

uint64_t patched(uint64_t word, Program::Patch::Kind kind, Number value) {
  using Patch = Program::Patch;
  switch (kind) {
    case Patch::kOffset:
      return word + value.integer;
    case Patch::kBool:
      return value.as_double() != 0;
    case Patch::kInt32:
      return static_cast<int32_t>(as_integer(value, INT32_MIN));
    case Patch::kInt64:
      return as_integer(value, INT64_MIN);
    case Patch::kFloat32:
      return std::bit_cast<uint32_t>(static_cast<float>(value.as_double()));
    case Patch::kFloat64:
      return std::bit_cast<uint64_t>(value.as_double());
  }
  return word;
}

void wait(uint64_t launches, Program::Turn turn) {
  turn == Program::Turn::kShared ? wait_for_launches(launches) : ring().help_until(launches);
}

}  // namespace

void issue(const Program::Launch& launch, std::span<const py::object> blocks, std::span<const Number> values,
           Program::Turn turn) {
  c10::SmallVector<uint64_t, 96> words(launch.words.begin(), launch.words.end());
  for (const auto& [position, value, kind] : launch.patches) {
    words[position] = patched(words[position], kind, values[value]);
  }
  c10::SmallVector<void*, 16> bindings;
  for (uint32_t slot : launch.slots) bindings.push_back(block_in(blocks[slot].ptr())->address);
  if (launch.dispatch.tiles == 1 && ring().idle()) {
    bindings.push_back(words.data());
    auto run = [&] { ring().run_here(launch.dispatch.kernel, bindings); };
    return turn == Program::Turn::kShared && launch.microseconds > kUnlockedMicroseconds ? without_gil(run) : run();
  }
  const uint64_t count = ring().append(launch.dispatch, bindings, words);
  for (uint32_t slot : launch.slots) block_in(blocks[slot].ptr())->last_use = count;
  if (launch.microseconds > kLongMicroseconds) {
    wait(count, turn);
  } else if (ring().crowded()) {
    wait(ring().uncrowded(), turn);
  }
}

bool Program::run(std::span<const py::object> storages, std::span<const Number> values, Turn turn) const {
  const Package& python = package();
  if (!fits()) return false;
  c10::SmallVector<py::object, 12> blocks(slots);
  for (uint32_t slot = 0; slot < operands; ++slot) {
    PyObject* block = python.storage.block.get(storages[slot].ptr());
    if (!block_in(block)) return false;
    blocks[slot] = py::reinterpret_borrow<py::object>(block);
  }
  int64_t launches = 0, flag_bytes = 0;
  for (const auto& step : steps) {
    if (auto* launch = std::get_if<Launch>(&step)) {
      issue(*launch, blocks, values, turn);
      ++launches;
    } else if (auto* allocate = std::get_if<Allocate>(&step)) {
      if (!(blocks[allocate->slot] = pool().take(allocate->nbytes))) return false;
    } else if (auto* check = std::get_if<Check>(&step)) {
      const Block* flag = block_in(blocks[check->slot].ptr());
      wait(flag->last_use, turn);
      int32_t bad;
      std::memcpy(&bad, flag->address, sizeof bad);
      if (bad) return false;
      flag_bytes += sizeof bad;
    } else {
      blocks[std::get<Release>(step).slot] = {};
    }
  }
  for (uint32_t slot = operands; slot < operands + results; ++slot) {
    python.storage.fill(storages[slot].ptr(), blocks[slot].ptr());
  }
  for (uint32_t slot : written) python.storage.note_write(storages[slot].ptr());
  python.counters.add(python.counters.launches, launches);
  if (flag_bytes) python.counters.add(python.counters.bytes_to_host, flag_bytes);
  return true;
}

}  // namespace eager_iree
