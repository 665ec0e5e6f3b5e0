// quantize, dequantize and calibration, to the bits of docs/numerics.md.
//
// Arrays are flat here. A thread takes octets of 8 neighbours, whose codes fill whole bytes, and a
// group is a run of octets.
#pragma once

#include "cuda/parameters.h"

constexpr int kConvertThreads = 256;

struct GroupParameter {
  uint8_t* elements;
  alignas(8) uint32_t octets;  // That share an element.

  template <typename Element>
  DEVICE float at(uint32_t octet, float otherwise = 0) const {
    if constexpr (kIsPresent<Element>) {
      if (elements)
        return Element::value(Fields<Element::kBits, 1>::load(elements, octet / octets)[0]);
    }
    return otherwise;
  }

  template <typename Element>
  DEVICE void set(uint32_t group, uint32_t code) const {
    Fields<Element::kBits, 1> one = {};
    one.put(0, code & (~0u >> (32 - Element::kBits)));
    one.store(elements, group);
  }
};

struct ConvertJob {
  const uint8_t* source;
  uint8_t* result;
  GroupParameter scale, zero_point, tensor_scale, bias;
  const float *entries, *edges;  // Of a codebook.
  alignas(8) uint32_t octets;
  alignas(8) int low, high;  // Of integer codes.
  alignas(8) float largest;  // What a symmetric group's largest magnitude maps to.
};

template <typename Code>
DEVICE float level_of(uint32_t code, float zero_point, const ConvertJob& job) {
  if constexpr (Code::kKind == Kind::kTable) {
    return job.entries[code];
  } else if constexpr (Code::kKind == Kind::kInteger) {
    return Code::value(code) - zero_point;
  } else {
    return Code::value(code);
  }
}

// Every backend gives the same NaN.
template <typename Value>
DEVICE uint32_t narrowed(float value) {
  return value != value ? Value::kNanCode : Value::code(value);
}

DEVICE int integer_code(float scaled, int zero_point, const ConvertJob& job) {
  return min(max(round_to_int(scaled), job.low - zero_point), job.high - zero_point) + zero_point;
}

template <typename Code>
DEVICE uint32_t code_of(float scaled, float zero_point, const ConvertJob& job) {
  if constexpr (Code::kKind == Kind::kTable) {
    return Code::code(scaled, job.edges);
  } else if constexpr (Code::kKind == Kind::kInteger) {
    return integer_code(scaled, int(zero_point), job) & ((1 << Code::kBits) - 1);
  } else {
    return Code::code(scaled);
  }
}

// The result is codes, or with kFake the values that they stand for.
template <typename ValueFormat, typename Code, bool kReciprocal, bool kFake>
struct Quantizer {
  using Value = ValueFormat;
  using Values = Fields<Value::kBits, 8>;

  static DEVICE void run(const Values& values, float scale, float zero_point, uint32_t octet,
                         const ConvertJob& job) {
    Fields<kFake ? Value::kBits : Code::kBits, 8> results = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      const float x = Value::value(values[i]);
      const uint32_t code =
          code_of<Code>(kReciprocal ? x * (1 / scale) : x / scale, zero_point, job);
      if constexpr (kFake) {
        results.put(i, narrowed<Value>(x != x ? x : level_of<Code>(code, zero_point, job) * scale));
      } else {
        results.put(i, code);
      }
    }
    results.store(job.result, octet);
  }
};

// Calls `convert(fields, octet)` for kOctets octets, after it has asked for them all.
template <int kBits, int kOctets, typename Convert>
DEVICE void for_octets(const ConvertJob& job, Convert convert) {
  const uint32_t first = block_index() * kOctets * kConvertThreads + thread_index();
  Fields<kBits, 8> fields[kOctets];
  UNROLL for (int i = 0; i < kOctets; ++i) {
    fields[i] =
        Fields<kBits, 8>::load(job.source, min(first + i * kConvertThreads, job.octets - 1));
  }
  UNROLL for (int i = 0; i < kOctets; ++i) {
    if (const uint32_t octet = first + i * kConvertThreads; octet < job.octets)
      convert(fields[i], octet);
  }
}

template <typename Scale>
DEVICE float full_scale(const ConvertJob& job, uint32_t octet) {
  return job.scale.at<Scale>(octet) * job.tensor_scale.at<Float32>(octet, 1);
}

template <typename Q, typename Scale, typename ZeroPoint, int kOctets>
KERNEL(kConvertThreads)
void quantize(const ConvertJob job) {
  for_octets<Q::Value::kBits, kOctets>(job, [&](const auto& values, uint32_t octet) {
    Q::run(values, full_scale<Scale>(job, octet), job.zero_point.at<ZeroPoint>(octet), octet, job);
  });
}

template <typename Value, typename Code, typename Scale, typename ZeroPoint, typename Bias,
          bool kFused, int kOctets>
KERNEL(kConvertThreads)
void dequantize(const ConvertJob job) {
  for_octets<Code::kBits, kOctets>(job, [&](const auto& codes, uint32_t octet) {
    const float scale = full_scale<Scale>(job, octet), bias = job.bias.at<Bias>(octet);
    const float zero_point = job.zero_point.at<ZeroPoint>(octet);
    Fields<Value::kBits, 8> values = {};
    UNROLL for (int i = 0; i < 8; ++i) {
      const float level = level_of<Code>(codes[i], zero_point, job);
      values.put(i, narrowed<Value>(!kIsPresent<Bias> ? level * scale
                                    : kFused          ? fmaf(level, scale, bias)
                                                      : level * scale + bias));
    }
    values.store(job.result, octet);
  });
}
