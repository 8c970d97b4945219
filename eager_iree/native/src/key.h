// Tables whose keys are short sequences of words.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace eager_iree {

using Key = c10::SmallVector<int64_t, 64>;
using Words = std::span<const int64_t>;

struct WordsHash {
  using is_transparent = void;
  size_t operator()(Words words) const {
    uint64_t hash = words.size();
    for (int64_t word : words) hash = (hash ^ (hash >> 29) ^ word) * 0x9E3779B97F4A7C15;
    return hash;
  }
};

struct WordsEqual {
  using is_transparent = void;
  bool operator()(Words a, Words b) const { return std::ranges::equal(a, b); }
};

template <class Value>
class Table {
 public:
  Value* find(const Key& key) {
    auto found = entries_.find(Words(key));
    return found == entries_.end() ? nullptr : &found->second;
  }
  Value& operator[](const Key& key) { return entries_[std::vector<int64_t>(key.begin(), key.end())]; }
  size_t size() const { return entries_.size(); }

 private:
  std::unordered_map<std::vector<int64_t>, Value, WordsHash, WordsEqual> entries_;
};

inline int64_t word_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

}  // namespace eager_iree
