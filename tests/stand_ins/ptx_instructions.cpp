// What each instruction computes. Approximate instructions are computed exactly.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "ptx.h"

namespace ptx {
namespace {

template <class T>
[[gnu::always_inline]] inline T read(Bits bits) {
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Signed integers fill their register, which may be wider than they are.
template <class T>
[[gnu::always_inline]] inline Bits bits_of(T value) {
  if constexpr (std::is_integral_v<T>) return value;
  Bits bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}

// An action that gives each thread's first operand `RESULT`. In that, `a`, `b` and `c` are the next operands as `T`,
// and `x`, `y` and `z` are their bits.
#define EACH(RESULT)                                                                \
  [](Block& block, const Instruction& in, const Threads& threads) {                 \
    int last = in.operands.size() - 1;                                              \
    [[maybe_unused]] int mode = in.mode;                                            \
    Bits *out = block.operand(in, 0), *xs = block.operand(in, 1);                   \
    Bits *ys = block.operand(in, std::min(2, last)), *zs = block.operand(in, last); \
    for (uint32_t t : threads) {                                                    \
      Bits x = xs[t], y = ys[t], z = zs[t];                                         \
      [[maybe_unused]] T a = read<T>(x), b = read<T>(y), c = read<T>(z);            \
      out[t] = bits_of(RESULT);                                                     \
    }                                                                               \
  }

struct Name {
  const std::vector<std::string>& parts;
  bool has(const char* part) const { return std::find(parts.begin(), parts.end(), part) != parts.end(); }
  bool operator==(const char* op) const { return parts[0] == op; }
};

// A comparison's mode is the set of outcomes that it holds for.
enum Outcome { less = 1, equal = 2, greater = 4, unordered = 8 };
const std::map<std::string, int> comparisons = {
    {"lt", 1},  {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7}, {"nan", 8}, {"lo", 1},
    {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"ls", 3},  {"hi", 4},  {"hs", 6}};

template <class T>
bool compare(T a, T b, int outcomes) {
  return outcomes & (a < b ? less : a == b ? equal : a > b ? greater : unordered);
}

template <class T>
Action common(Instruction& in, Name name) {
  if (name == "mov" || (name == "cvta" && name.has("global"))) return EACH(a);
  if (name == "selp") return EACH(z & 1 ? a : b);
  if (!(name == "setp")) return nullptr;
  in.mode = comparisons.at(name.parts[1]);
  if (name.has("and")) return EACH(compare(a, b, mode) & z);
  if (name.has("or")) return EACH(compare(a, b, mode) | z);
  if (name.has("xor")) return EACH(compare(a, b, mode) ^ z);
  return EACH(compare(a, b, mode));
}

template <class T>
T fma_downward(T a, T b, T c) {
  long double exact = (long double)a * b + c;
  return T(exact) > exact ? std::nextafter(T(exact), -std::numeric_limits<T>::infinity()) : T(exact);
}

// -0 is less than +0, and a number wins over NaN unless the instruction says otherwise.
template <class T>
T extreme(T a, T b, bool greatest, bool keeps_nan) {
  if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
  return (a == b ? std::signbit(a) : a < b) == greatest ? b : a;
}

template <class T>
Action floating(Instruction& in, Name name) {
  if (name == "fma" && name.has("rm")) return EACH(fma_downward(a, b, c));
  if (name.has("rm") || name.has("rp") || name.has("rz") || name.has("sat")) return nullptr;
  in.mode = name.has("NaN");
  if (name == "add") return EACH(a + b);
  if (name == "sub") return EACH(a - b);
  if (name == "mul") return EACH(a * b);
  if (name == "div") return EACH(a / b);
  if (name == "fma") return EACH(std::fma(a, b, c));
  if (name == "neg") return EACH(-a);
  if (name == "abs") return EACH(std::abs(a));
  if (name == "min") return EACH(extreme(a, b, false, mode));
  if (name == "max") return EACH(extreme(a, b, true, mode));
  if (name == "copysign") return EACH(std::copysign(b, a));
  if (name == "rcp") return EACH(1 / a);
  if (name == "sqrt") return EACH(std::sqrt(a));
  if (name == "rsqrt") return EACH(1 / std::sqrt(a));
  if (name == "ex2") return EACH(std::exp2(a));
  if (name == "lg2") return EACH(std::log2(a));
  return common<T>(in, name);
}

template <class T>
Action integer(Instruction& in, Name name) {
  constexpr unsigned width = 8 * sizeof(T);
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  if (name.has("cc") || name.has("sat")) return nullptr;
  if (name == "add") return EACH(x + y);
  if (name == "sub") return EACH(x - y);
  if (name == "mul" && name.has("hi")) return EACH(Bits(Wide(a) * b >> width));
  if (name == "mul") return EACH(Bits(a) * Bits(b));
  if (name == "mad" && !name.has("hi")) return EACH(Bits(a) * Bits(b) + z);
  // A GPU does not trap on these, so neither may the host.
  if (name == "div") return EACH(b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-x) : T(a / b));
  if (name == "rem") return EACH(b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b));
  if (name == "neg") return EACH(-x);
  if (name == "abs") return EACH(a > 0 ? x : -x);
  if (name == "min") return EACH(a < b ? a : b);
  if (name == "max") return EACH(a < b ? b : a);
  if (name == "and") return EACH(x & y);
  if (name == "or") return EACH(x | y);
  if (name == "xor") return EACH(x ^ y);
  if (name == "not") return EACH(~x);
  if (name == "shl") return EACH(uint32_t(y) < width ? x << uint32_t(y) : 0);
  if (name == "shr") return EACH(Bits(Wide(a) >> std::min(uint32_t(y), unsigned(width))));
  if (name == "bfe") return EACH(T(T(x << (width - std::min<Bits>(y + z, +width))) >> (width - z)));
  if (name == "clz") return EACH(a ? __builtin_clzll(x << (64 - width)) : int(width));
  if (name == "popc") return EACH(__builtin_popcountll(x << (64 - width)));
  if (name == "shf" && name.has("wrap") && name.has("l")) return EACH((y << 32 | uint32_t(x)) << z % 32 >> 32);
  if (name == "shf" && name.has("wrap")) return EACH((y << 32 | uint32_t(x)) >> z % 32);
  return common<T>(in, name);
}

Bits permute_bytes(Bits bytes, Bits selectors) {
  Bits result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    int8_t byte = bytes >> 8 * (selectors & 7);
    result |= Bits(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

enum Rounding { keep, down, up, inward, nearest, unit_interval };

template <class To, class From>
To converted(From value, int mode) {
  if constexpr (std::is_floating_point_v<From>) {
    if (mode == down) value = std::floor(value);
    if (mode == up) value = std::ceil(value);
    if (mode == inward) value = std::trunc(value);
    if (mode == nearest) value = std::nearbyint(value);
    if (mode == unit_interval) value = value > 0 ? std::min<From>(value, 1) : 0;
    if constexpr (std::is_integral_v<To>) {
      if (value != value) return 0;
      if (value <= From(std::numeric_limits<To>::min())) return std::numeric_limits<To>::min();
      if (value >= From(std::numeric_limits<To>::max())) return std::numeric_limits<To>::max();
    }
  }
  return To(value);
}

// Calls `choose` with a zero of the named type.
template <class Choose>
Action with_type(const std::string& type, Choose choose) {
  if (type == "f32") return choose(0.f);
  if (type == "f64") return choose(0.);
  if (type == "s8") return choose(int8_t());
  if (type == "s16") return choose(int16_t());
  if (type == "s32") return choose(int32_t());
  if (type == "s64") return choose(int64_t());
  if (type == "u8" || type == "b8") return choose(uint8_t());
  if (type == "u16" || type == "b16" || type == "pred") return choose(uint16_t());
  if (type == "u32" || type == "b32") return choose(uint32_t());
  if (type == "u64" || type == "b64") return choose(uint64_t());
  return nullptr;
}

template <class To, class T>
Action conversion() {
  return EACH(converted<To>(a, mode));
}

template <class T, bool writes>
void transfer(Block& block, const Instruction& in, const Threads& threads) {
  int count = in.operands.size() - 2, address = writes ? 0 : count;
  Bits *bases = block.operand(in, address), *offsets = block.operand(in, address + 1);
  for (uint32_t t : threads) {
    char* memory = block.locate(in.space, bases[t] + offsets[t], count * sizeof(T), t, writes);
    for (int i = 0; i < count; ++i) {
      T value;
      if (writes) memcpy(memory + i * sizeof(T), &block.operand(in, 2 + i)[t], sizeof(T));
      memcpy(&value, memory + i * sizeof(T), sizeof(T));
      if (!writes) block.operand(in, i)[t] = bits_of(value);
    }
  }
}

// The mode of these two is the width of a part.
void pack(Block& block, const Instruction& in, const Threads& threads) {
  for (uint32_t t : threads) {
    Bits whole = 0;
    for (int i = in.operands.size() - 1; i; --i)
      whole = whole << in.mode | (block.operand(in, i)[t] & ((Bits(1) << in.mode) - 1));
    block.operand(in, 0)[t] = whole;
  }
}

void unpack(Block& block, const Instruction& in, const Threads& threads) {
  int count = in.operands.size() - 1;
  for (uint32_t t : threads)
    for (int i = 0; i < count; ++i) block.operand(in, i)[t] = block.operand(in, count)[t] >> i * in.mode;
}

Action action_for(Instruction& in, Name name) {
  const std::string& type = name.parts.back();
  if (name == "pack" || name == "unpack") {
    in.mode = std::stoi(type.substr(1)) / (in.operands.size() - 1);
    return name == "pack" ? pack : unpack;
  }
  if (name == "prmt" && name.parts.size() == 2) {
    using T = uint32_t;
    return EACH(permute_bytes(y << 32 | a, z));
  }
  if (name == "ld" || name == "st") {
    if (name.has("shared")) in.space = Space::shared;
    if (name.has("local")) in.space = Space::local;
    if (name.has("param")) in.space = Space::parameter;
    return with_type(type, [&](auto zero) {
      return name == "st" ? transfer<decltype(zero), true> : transfer<decltype(zero), false>;
    });
  }
  if (name == "cvt") {
    if (name.has("rm") || name.has("rp") || name.has("rz")) return nullptr;
    const char* roundings[] = {"", "rmi", "rpi", "rzi", "rni", "sat"};
    for (int mode = down; mode <= unit_interval; ++mode)
      if (name.has(roundings[mode])) in.mode = mode;
    return with_type(name.parts[name.parts.size() - 2], [&](auto to) {
      return with_type(type, [](auto from) { return conversion<decltype(to), decltype(from)>(); });
    });
  }
  return with_type(type, [&](auto zero) -> Action {
    using T = decltype(zero);
    if constexpr (std::is_floating_point_v<T>) return floating<T>(in, name);
    if constexpr (std::is_integral_v<T> && sizeof(T) > 1) return integer<T>(in, name);
    return nullptr;
  });
}

}  // namespace

void decode(Instruction& instruction, const std::vector<std::string>& name) {
  instruction.action = action_for(instruction, {name});
  if (!instruction.action) throw Fault("the stand-in lacks the instruction " + instruction.text);
}

}  // namespace ptx
