// How IREE calls a CPU kernel: version 0.6 of its executable-library ABI (hal/local/executable_library.h).
#pragma once

#include <cstddef>
#include <cstdint>

namespace eager_iree::abi {

constexpr uint32_t kVersion = 6;

struct DispatchState {
  uint32_t workgroup_size_x = 1, workgroup_size_y = 1;
  uint16_t workgroup_size_z = 1;
  uint16_t constant_count = 0;
  uint32_t workgroup_count_x = 1, workgroup_count_y = 1;
  uint16_t workgroup_count_z = 1;
  uint8_t max_concurrency = 1;
  uint8_t binding_count = 0;
  const uint32_t* constants = nullptr;
  void* const* binding_ptrs = nullptr;
  const size_t* binding_lengths = nullptr;
};

struct WorkgroupState {
  uint32_t workgroup_id_x = 0, workgroup_id_y = 0;
  uint16_t workgroup_id_z = 0;
  uint16_t reserved = 0;
  uint32_t processor_id = 0;
  void* local_memory = nullptr;
  uint32_t local_memory_size = 0;
};

// Our kernels import nothing, and so never read the environment.
using Kernel = int (*)(const void* environment, const DispatchState*, const WorkgroupState*);

}  // namespace eager_iree::abi
