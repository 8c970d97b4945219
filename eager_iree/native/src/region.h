// The ops that wait to be fused: the twin of `dispatch.fusion.OpenRegion`.
//
// Deferring an op is a step in a trie that mirrors Python's paths, and ending a region is a look-up by its node and by
// which results are still alive. Python decides each step and makes each program, once.
#pragma once

#include <memory>
#include <optional>

#include "key.h"
#include "program.h"

namespace eager_iree {

// `dispatch.jobs.Origin`.
struct Origin {
  PyObject* thread;
  bool strict, flushes_subnormals;

  static Origin of(PyObject* thread);
  bool operator==(const Origin&) const = default;
};

// One call of the Python plan `plan`. `storages` and `values` are laid out as a `dispatch.jobs.Job`'s.
struct Job {
  PyObject* plan;
  size_t operands;
  Storages storages;
  Values values;
  Origin origin;
};

class OpenRegion {
 public:
  enum class Verdict { kJoined, kStartsAnother, kUnknown };

  // `path_type` is `dispatch.fusion.Path`.
  void configure(py::object path_type);
  bool is_open() const { return node_ || handed_over_; }

  // Runs no Python code. For `kUnknown`, call `learn` and try again.
  Verdict add(const Job& job);
  void learn(const Job& job);

  // Runs the region and is then empty, unless only Python can run it.
  bool run();
  // Gives the fields of a `dispatch.fusion.Region`. It counts as open until `handed_over` is called.
  py::tuple hand_over();
  void handed_over() { handed_over_ = false; }

 private:
  struct Replay {
    std::shared_ptr<const Program> program;
    std::vector<uint32_t> slots;
  };
  struct Node {
    explicit Node(py::object of_path);
    py::object path, replays_by_liveness;
    std::vector<uint32_t> inputs, made;
    // Null where the op starts another region.
    Table<std::shared_ptr<Node>> following;
    Table<Replay> replays;
    // The step that was taken last, which a loop takes again. It spares the table's misses in the processor's cache.
    c10::SmallVector<int64_t, 8> last_step;
    const std::shared_ptr<Node>* last_next = nullptr;

    const std::shared_ptr<Node>* next(const Key& step);
  };

  Key step_of(const Job& job) const;
  bool is_live(uint32_t slot) const { return Py_REFCNT(storages_[slot].ptr()) > 1; }
  const Replay* find_replay();
  Storages clear();

  py::object path_type_;
  std::shared_ptr<Node> root_, node_;
  bool handed_over_ = false;
  Origin origin_{};
  py::object thread_;
  Storages storages_;
  c10::SmallVector<int64_t, 8> starts_;
  Values numbers_;
};

OpenRegion& open_region();

}  // namespace eager_iree
