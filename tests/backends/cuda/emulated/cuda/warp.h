// ffi/cuda/warp.h in plain C++. A block's threads are fibers, which take turns at barriers.
//
// A copy lands only when it is waited for, and shared memory starts as NaN, so a missing wait or
// barrier shows. A barrier that some threads never reach ends the launch.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

#define DEVICE inline
#define KERNEL(most_threads)
#define SHARED static
#define UNROLL

using std::max;
using std::min;

namespace emulated {

struct Barrier {
  int arrived = 0, round = 0;
};

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
};

struct Thread {
  ucontext_t context;
  std::vector<char> stack;
  bool done;
  std::deque<std::vector<Copy>> copies;
  // What it shows its warp. Two take turns, so that one barrier is enough for an exchange.
  uint32_t shown[2][6];
  int exchanges;
};

struct alignas(128) Line {
  uint8_t bytes[128];
};

inline std::vector<Thread> threads;
inline std::vector<Line> shared;
inline Barrier block_barrier, warp_barriers[32];
inline ucontext_t scheduler;
inline int current, block[3];
inline bool has_moved;

inline void meet(Barrier& barrier, int count) {
  const int round = barrier.round;
  has_moved = true;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) swapcontext(&threads[current].context, &scheduler);
}

// Gives a function from a lane and an index to the word that it has shown.
inline auto exchange(std::initializer_list<uint32_t> words) {
  const int turn = threads[current].exchanges++ % 2, first = current / 32 * 32;
  std::copy(words.begin(), words.end(), threads[current].shown[turn]);
  meet(warp_barriers[current / 32], 32);
  return [=](int lane, int index) { return threads[first + lane].shown[turn][index]; };
}

// False if threads wait for each other for ever.
inline bool run_block(int shared_bytes, void (*kernel)()) {
  shared.resize(shared_bytes / sizeof(Line) + 1);
  std::memset(shared.data(), 0xff, shared.size() * sizeof(Line));
  for (Thread& thread : threads) {
    thread.stack.resize(1 << 16), thread.done = false, thread.exchanges = 0;
    thread.copies.assign(1, {});
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, kernel, 0);
  }
  for (has_moved = true; has_moved;) {
    has_moved = false;
    for (current = 0; current < int(threads.size()); ++current) {
      if (!threads[current].done) swapcontext(&scheduler, &threads[current].context);
    }
  }
  return std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.done; });
}

template <typename Job>
bool launch(void (*kernel)(Job), const int64_t* grid, const void* fields, size_t size) {
  static void (*body)(Job);
  static Job job;
  if (size != sizeof job) return false;
  body = kernel, std::memcpy(&job, fields, size), threads.resize(grid[3]);
  // XLA's threads flush subnormals.
  std::fenv_t environment;
  std::fegetenv(&environment), std::fesetenv(FE_DFL_ENV);
  bool has_ended = true;
  for (int i = 0; has_ended && i < grid[0] * grid[1] * grid[2]; ++i) {
    block[0] = i % grid[0], block[1] = i / grid[0] % grid[1], block[2] = i / grid[0] / grid[1];
    has_ended = run_block(grid[4], [] { body(job), threads[current].done = has_moved = true; });
  }
  std::fesetenv(&environment);
  return has_ended;
}

}  // namespace emulated

inline int thread_index() { return emulated::current; }
inline int thread_count() { return int(emulated::threads.size()); }
inline uint32_t block_index(int axis = 0) { return emulated::block[axis]; }
inline void sync_block() { emulated::meet(emulated::block_barrier, thread_count()); }
inline void sync_warp() { emulated::meet(emulated::warp_barriers[thread_index() / 32], 32); }
inline uint32_t shuffle(uint32_t value, int lane) { return emulated::exchange({value})(lane, 0); }
inline uint8_t* dynamic_shared_memory() { return emulated::shared.data()->bytes; }

template <int kBytes>
void copy_async(void* to, const void* from, bool exists) {
  if ((uintptr_t(to) | uintptr_t(from)) % kBytes) __builtin_trap();
  emulated::threads[thread_index()].copies.back().push_back({to, exists ? from : nullptr, kBytes});
}

inline void commit_copies() { emulated::threads[thread_index()].copies.emplace_back(); }

template <int kPending>
void wait_for_copies() {
  auto& groups = emulated::threads[thread_index()].copies;
  for (; groups.size() > kPending + 1; groups.pop_front()) {
    for (const auto [to, from, bytes] : groups.front()) {
      from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
    }
  }
}

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float half_of(uint32_t pair, int half) { return as_float(pair >> 16 * half << 16); }

inline float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite = std::ldexp(float(mantissa + (exponent ? 1024 : 0)), max(exponent, 1) - 25);
  return std::copysign(exponent < 31 ? finite : mantissa ? NAN : INFINITY, bits >> 15 ? -1.f : 1.f);
}

inline uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float magnitude = min(std::fabs(value), 65536.f);
  const int exponent = max(std::ilogb(magnitude), -14);
  const int code = ((exponent + 14) << 10) + int(std::rint(std::ldexp(magnitude, 10 - exponent)));
  return code | std::signbit(value) << 15;
}

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = as_bits(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A GPU's sums may differ in their last bits.
inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto of = emulated::exchange({a[0], a[1], a[2], a[3], b0, b1});
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 16; ++k) {
      sum += double(half_of(of(4 * g + k % 8 / 2, i / 2 + k / 8 * 2), k % 2)) *
             half_of(of(4 * (2 * t + i % 2) + k % 8 / 2, 4 + k / 8), k % 2);
    }
    c[i] = float(sum);
  }
}

inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto one = [&](int i) -> uint32_t {
    return to_bfloat16(std::fma(half_of(a, i), half_of(b, i), half_of(c, i)));
  };
  return one(0) | one(1) << 16;
}

inline uint32_t and_xor(uint32_t a, uint32_t mask, uint32_t flip) { return (a & mask) ^ flip; }
inline uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; }
inline uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000); }

inline int round_to_int(float value) {
  return std::isnan(value) ? 0 : int(std::clamp(std::rint(double(value)), -0x1p31, 0x1p31 - 1));
}
