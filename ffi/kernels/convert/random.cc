#include "kernels/convert/random.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr int kInterleaved = RandomBits::kInterleaved;

JQ_INLINE U32 rotate_left(U32 v, int bits) {
  // AVX2 has no rotation, but it can move whole bytes in one instruction.
  if (kLanes != 8 || bits % 8) return v << bits | v >> (32 - bits);
  const uint32_t order = 0x03020100u << bits | 0x03020100u >> (32 - bits);
  return shuffle_bytes(v, U32(lane_numbers() & 3) * 0x04040404 + order);
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), used as `jax.random.bits` uses it: the
// counter is the element's 64-bit index, high word first, and the result is the xor of the two
// words.
JQ_INLINE void threefry(const uint32_t* key, int64_t counter, uint32_t* words) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bda};
  const auto first = uint32_t(counter);
  U32 a[kInterleaved], b[kInterleaved];
  JQ_UNROLL for (int v = 0; v < kInterleaved; ++v) {
    const U32 low = U32(lane_numbers() + v * kLanes) + first;
    a[v] = uint32_t(counter >> 32) + schedule[0] - U32(low < first);
    b[v] = low + schedule[1];
  }
  JQ_UNROLL for (uint32_t group = 1; group <= 5; ++group) {
    JQ_UNROLL for (int step = 0; step < 4; ++step) {
      const int rotation = kRotations[(group - 1) % 2 * 4 + step];
      JQ_UNROLL for (int v = 0; v < kInterleaved; ++v) {
        a[v] += b[v];
        b[v] = rotate_left(b[v], rotation) ^ a[v];
      }
    }
    JQ_UNROLL for (int v = 0; v < kInterleaved; ++v) {
      a[v] += schedule[group % 3];
      b[v] += schedule[(group + 1) % 3] + group;
    }
  }
  JQ_UNROLL for (int v = 0; v < kInterleaved; ++v) store(words + v * kLanes, a[v] ^ b[v]);
}

}  // namespace

const uint32_t* RandomBits::at(int64_t start, int64_t count) {
  if (!source_.words) return nullptr;
  if (source_.period == 0) {
    if (count % kWholeBytes == 0) return source_.words + start;
    std::memcpy(words_, source_.words + start, count * sizeof(uint32_t));
    return words_;
  }
  for (int64_t done = 0, length; done < count; done += length) {
    const uint32_t* key = source_.words + (start + done) / source_.period * 2;
    const int64_t counter = (start + done) % source_.period;
    length = min(source_.period - counter, count - done);
    for (int64_t i = 0; i < length; i += kInterleaved * kLanes)
      threefry(key, counter + i, words_ + done + i);
  }
  return words_;
}

}  // namespace jaxquant::JQ_BUILD
