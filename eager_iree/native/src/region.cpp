#include "region.h"

#include <pybind11/stl.h>

namespace eager_iree {
namespace {

// A collection may run finalizers, and so any Python code, at any allocation of a container.
class NoCollection {
 public:
  NoCollection() : was_on_(PyGC_Disable()) {}
  ~NoCollection() {
    if (was_on_) PyGC_Enable();
  }

 private:
  int was_on_;
};

}  // namespace

Origin Origin::of(PyObject* thread) {
  return {thread, package().settings.strict.get(thread) == Py_True, eager_iree::flushes_subnormals()};
}

OpenRegion::Node::Node(py::object of_path)
    : path(std::move(of_path)),
      replays_by_liveness(path.attr("replays")),
      inputs(path.attr("inputs").cast<std::vector<uint32_t>>()),
      made(py::list(path.attr("made")).cast<std::vector<uint32_t>>()) {}

const std::shared_ptr<OpenRegion::Node>* OpenRegion::Node::next(const Key& step) {
  if (!last_next || !std::ranges::equal(step, last_step)) {
    last_next = following.find(step);
    last_step.assign(step.begin(), step.end());
  }
  return last_next;
}

void OpenRegion::configure(py::object path_type) {
  path_type_ = std::move(path_type);
  root_ = std::make_shared<Node>(path_type_.attr("root"));
}

// The plan, and then a slot and an offset for each operand. Offsets in a storage count from its first use.
Key OpenRegion::step_of(const Job& job) const {
  Key step{word_of(job.plan)};
  const size_t known = storages_.size();
  c10::SmallVector<size_t, 8> first_uses;
  for (size_t i = 0; i < job.operands; ++i) {
    const py::object& storage = job.storages[i];
    size_t slot = known;
    while (slot && !storages_[slot - 1].is(storage)) --slot;
    if (slot) {
      step.append({static_cast<int64_t>(slot - 1), job.values[i].integer - starts_[slot - 1]});
      continue;
    }
    while (slot < first_uses.size() && !job.storages[first_uses[slot]].is(storage)) ++slot;
    if (slot == first_uses.size()) first_uses.push_back(i);
    step.append({static_cast<int64_t>(known + slot), job.values[i].integer - job.values[first_uses[slot]].integer});
  }
  return step;
}

OpenRegion::Verdict OpenRegion::add(const Job& job) {
  if (handed_over_ || (node_ && job.origin != origin_)) return Verdict::kStartsAnother;
  const Key step = step_of(job);
  const std::shared_ptr<Node>* next = (node_ ? node_ : root_)->next(step);
  if (!next) return Verdict::kUnknown;
  if (!*next) return Verdict::kStartsAnother;
  for (size_t i = 0; i < job.storages.size(); ++i) {
    const bool is_result = i >= job.operands;
    if (is_result || step[1 + 2 * i] == static_cast<int64_t>(storages_.size())) {
      storages_.push_back(job.storages[i]);
      starts_.push_back(is_result ? 0 : job.values[i].integer);
    }
  }
  numbers_.append(job.values.begin() + job.operands, job.values.end());
  if (!node_) {
    origin_ = job.origin;
    thread_ = py::reinterpret_borrow<py::object>(origin_.thread);
  }
  node_ = std::shared_ptr<Node>(*next);
  return Verdict::kJoined;
}

void OpenRegion::learn(const Job& job) {
  // Other threads may change the region while Python runs, but not what follows this node.
  const std::shared_ptr<Node> node = node_ ? node_ : root_;
  const Key step = step_of(job);
  py::tuple places(job.operands);
  for (size_t i = 0; i < job.operands; ++i) places[i] = py::make_tuple(step[1 + 2 * i], step[2 + 2 * i]);
  py::object path = node->path.attr("extended")(py::handle(job.plan), places);
  auto next = path.is_none() ? nullptr : std::make_shared<Node>(path);
  node->following[step] = std::move(next);
  // Python starts a new trie when the old one has grown too large.
  if (py::object root = path_type_.attr("root"); !root.is(root_->path)) {
    std::exchange(root_, std::make_shared<Node>(root));
  }
}

const OpenRegion::Replay* OpenRegion::find_replay() {
  Key live;
  for (uint32_t slot : node_->made) live.push_back(is_live(slot));
  if (const Replay* replay = node_->replays.find(live); replay && replay->program->fits()) return replay;
  NoCollection quiet;
  py::tuple liveness(live.size());
  for (size_t i = 0; i < live.size(); ++i) liveness[i] = py::bool_(live[i] != 0);
  PyObject* found = PyDict_GetItem(node_->replays_by_liveness.ptr(), liveness.ptr());
  if (!found) return nullptr;
  auto [program, slots] = py::handle(found).cast<std::pair<std::shared_ptr<Program>, std::vector<uint32_t>>>();
  return &(node_->replays[live] = Replay{std::move(program), std::move(slots)});
}

bool OpenRegion::run() {
  if (!node_ || origin_.flushes_subnormals != flushes_subnormals() || package().needs_python()) return !is_open();
  const Replay* replay = find_replay();
  if (!replay) return false;
  Storages storages;
  for (uint32_t slot : replay->slots) storages.push_back(storages_[slot]);
  Values values;
  for (uint32_t slot : node_->inputs) values.push_back(Number::of_int(starts_[slot]));
  values.append(numbers_);
  if (!replay->program->run(storages, values, Program::Turn::kExclusive)) return false;
  clear();
  return true;
}

py::tuple OpenRegion::hand_over() {
  Storages dropped;
  NoCollection quiet;
  py::list storages(storages_.size()), starts, numbers;
  for (uint32_t slot : node_->inputs) storages[slot] = storages_[slot];
  for (uint32_t slot : node_->made) storages[slot] = is_live(slot) ? storages_[slot] : py::none();
  for (int64_t start : starts_) starts.append(start);
  for (Number number : numbers_) numbers.append(number.to_python());
  py::tuple origin = py::make_tuple(thread_, origin_.strict, origin_.flushes_subnormals);
  py::tuple fields = py::make_tuple(node_->path, storages, starts, numbers, origin);
  handed_over_ = true;
  dropped = clear();
  return fields;
}

// Gives the storages, so that they are dropped only once the region is empty: that may run Python code.
Storages OpenRegion::clear() {
  Storages storages = std::move(storages_);
  storages_.clear();
  starts_.clear();
  numbers_.clear();
  std::exchange(node_, nullptr);
  return storages;
}

OpenRegion& open_region() {
  static auto* instance = new OpenRegion;
  return *instance;
}

}  // namespace eager_iree
