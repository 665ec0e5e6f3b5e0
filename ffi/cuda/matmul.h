// A few rows of inputs times (N, K) weights, which are read as a QArray stores them.
//
// The weights are the 16-row operand of the matrix instruction, and the inputs its 8 columns. Codes
// become exact bfloat16s and each group's float32 sum is scaled afterwards, so no weight is
// rounded. An input that is no bfloat16 comes as the sum of two or three, each in a column of its
// own.
//
// The register tile of a warp is kTiles x 16 outputs by kOctets x 8 columns. The warps of a block
// split K, each with its own ring of kStages buffers, and add their sums once, in a fixed order.
#pragma once

#include "cuda/parameters.h"

constexpr int kMaxWarps = 8, kChunks = kStep / 32;

struct MatmulJob {
  const uint16_t* x;      // (batches, rows, terms, k), where k is padded to a multiple of 8.
  const uint8_t* codes;   // (matrices, n, row_bytes)
  const uint16_t* table;  // (terms, entries)
  const int* indices;     // Each batch's matrix. Without them, it is the batch's own.
  Parameter scale, zero_point, offset, tensor_scale;
  alignas(8) int batches, rows, terms, k, matrices, n, row_bytes;
  alignas(8) int window;      // The most rows that a block takes.
  alignas(8) int warp_bytes;  // Of shared memory.
  uint8_t* y;                 // (batches, rows, n)
};

// kGroup inputs share all parameters. Rows of codes are aligned to kCopy bytes.
template <typename CodeFormat, int kGroupSize, int kCopyBytes, typename ScaleReader,
          typename ZeroPointReader, typename OffsetReader, bool kTensorScale>
struct Weights {
  using Code = CodeFormat;
  using Scale = ScaleReader;
  using ZeroPoint = ZeroPointReader;
  using Offset = OffsetReader;
  static constexpr bool kHasTensorScale = kTensorScale;
  static constexpr int kGroup = kGroupSize, kCopy = kCopyBytes;
  static constexpr int kStepBytes = kStep * Code::kBits / 8;
  // Of rows in shared memory. The padding spreads them over the banks.
  static constexpr int kStride = kStepBytes + (Code::kBits == 8 ? 32 : 16);
};

// What a block of threads multiplies. It has nothing to do if `rows` is 0.
struct BlockTile {
  int matrix, first_row, rows, first_output;
};

// The grid is (windows, batches, outputs), so blocks that read the same weights run together.
DEVICE BlockTile tile_of_block(const MatmulJob& job, int outputs) {
  const int before = block_index(0) * job.window, batch = block_index(1);
  int matrix = batch, batches = 1;
  if (job.indices) {
    // The first of a few neighbours with the same index computes them all.
    const int span = max(job.window / job.rows, 1), index = job.indices[batch];
    const int end = min(batch - batch % span + span, job.batches);
    if (batch % span && job.indices[batch - 1] == index) return {};
    while (batch + batches < end && job.indices[batch + batches] == index) ++batches;
    matrix = min(max(index, 0), job.matrices - 1);
  }
  const int rows = min(batches * job.rows - before, job.window);
  return {matrix, batch * job.rows + before, rows, int(block_index(2)) * outputs};
}

// Past the last row it repeats that row, and past a row's end it gives the code 0.
template <typename W, int kRows>
DEVICE void copy_codes(uint8_t* to, const uint8_t* from, int rows, int row_bytes, int step) {
  constexpr int kPieces = W::kStepBytes / W::kCopy, kTurns = kRows * kPieces / 32;
  const auto copy = [&](int turn) {
    const int piece = 32 * turn + thread_index() % 32, row = piece / kPieces,
              byte = piece % kPieces * W::kCopy;
    const bool exists = step * W::kStepBytes + byte < row_bytes;
    const uint8_t* source = from + uint32_t(min(row, rows - 1) * row_bytes +
                                            (exists ? step * W::kStepBytes + byte : 0));
    if constexpr (W::kCopy == 1) {
      to[row * W::kStride + byte] = exists ? *source : 0;
    } else {
      copy_async<W::kCopy>(to + row * W::kStride + byte, source, exists);
    }
  };
  if constexpr (kTurns <= 32) {
    UNROLL for (int turn = 0; turn < kTurns; ++turn) copy(turn);
  } else {
    for (int turn = 0; turn < kTurns; ++turn) copy(turn);
  }
}

// A lane's part of 32 inputs of 16 outputs, or of 8 columns: 8 neighbours along K, in the order of
// `pair_of`. That order is free, so long as both operands have it.
struct WeightChunk {
  uint32_t halves[2][4];
};
struct InputChunk {
  uint32_t pairs[4];
};

DEVICE void multiply_chunks(float (&sums)[4], const WeightChunk& w, const InputChunk& x) {
  mma(sums, w.halves[0], x.pairs[0], x.pairs[1]);
  mma(sums, w.halves[1], x.pairs[2], x.pairs[3]);
}

using Inputs = Fields<16, 8>;

DEVICE InputChunk paired(const Inputs& x) {
  const uint32_t* w = x.words;
  return {{low_halves(w[0], w[2]), high_halves(w[0], w[2]), low_halves(w[1], w[3]),
           high_halves(w[1], w[3])}};
}

// `codes` points at the lane's upper row.
template <typename W>
DEVICE WeightChunk decode_weights(const uint8_t* codes, const uint16_t* table) {
  using Code = typename W::Code;
  WeightChunk chunk;
  UNROLL for (int lower = 0; lower < 2; ++lower) {
    const auto eight = Fields<Code::kBits, 8>::load(codes + 8 * lower * W::kStride, 0);
    UNROLL for (int i = 0; i < 4; ++i) {
      uint32_t& pair = chunk.halves[i / 2][i % 2 * 2 + lower];
      if constexpr (Code::kKind == Kind::kTable) {
        pair = Code::pair(pair_of(eight, i), table);
      } else {
        pair = Code::pair(pair_of(eight, i));
      }
    }
  }
  return chunk;
}

// 16 outputs of a warp, for kOctets x 8 columns.
template <typename W, int kOctets>
class Tile {
 public:
  DEVICE void start(const MatmulJob& job, int matrix, int first_output) {
    const int output = min(first_output + thread_index() % kTileRows, job.n - 1);
    scale_.start(job.scale, matrix, output);
    zero_point_.start(job.zero_point, matrix, output);
    offset_.start(job.offset, matrix, output);
    if constexpr (W::kHasTensorScale) {
      tensor_scale_ = reinterpret_cast<const float*>(
          job.tensor_scale.elements)[job.tensor_scale.row_of(matrix, output)];
    }
  }

  DEVICE void fetch_parameters(const MatmulJob& job, int step) {
    scale_.fetch(job.scale, step);
    zero_point_.fetch(job.zero_point, step);
    offset_.fetch(job.offset, step);
  }

  DEVICE void decode_parameters() {
    scale_.decode(tensor_scale_);
    zero_point_.decode(-power_of_two(-kHeadroom));
    offset_.decode(1);
  }

  DEVICE void add(WeightChunk w, const InputChunk (&x)[kOctets], int group) {
    if constexpr (kIsPresent<typename W::ZeroPoint>) {
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const uint32_t negated = as_bits(zero_point_.of(row(lower), group));
        UNROLL for (int i = 0; i < 4; ++i) {
          uint32_t& pair = w.halves[i / 2][i % 2 * 2 + lower];
          pair = add_pairs(pair, high_halves(negated, negated));
        }
      }
    }
    UNROLL for (int o = 0; o < kOctets; ++o) multiply_chunks(sums_[o], w, x[o]);
  }

  // An offset multiplies the sum of its group's inputs.
  DEVICE void end_group(int group, const float (&input_sums)[kOctets][4]) {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      accumulate(sums_, lower, scale_.of(row(lower), group));
      if constexpr (kIsPresent<typename W::Offset>) {
        accumulate(input_sums, lower, offset_.of(row(lower), group));
      }
    }
    UNROLL for (int i = 0; i < 4 * kOctets; ++i) sums_[i / 4][i % 4] = 0;
  }

  // Into an array of (columns, outputs).
  DEVICE void store(float* to, int outputs) const {
    UNROLL for (int i = 0; i < 4 * kOctets; ++i) {
      const int column = i / 4 * 8 + thread_index() % 4 * 2 + i % 2;
      to[column * outputs + row(i / 2 % 2)] = totals_[i / 4][i % 4];
    }
  }

 private:
  static DEVICE int row(int lower) { return thread_index() % 32 / 4 + 8 * lower; }

  DEVICE void accumulate(const float (&sums)[kOctets][4], int lower, float factor) {
    UNROLL for (int i = 0; i < 2 * kOctets; ++i) {
      float& total = totals_[i / 2][2 * lower + i % 2];
      total = fmaf(sums[i / 2][2 * lower + i % 2], factor, total);
    }
  }

  TileParameters<typename W::Scale, W::kGroup> scale_;
  TileParameters<typename W::ZeroPoint, W::kGroup> zero_point_;
  TileParameters<typename W::Offset, W::kGroup> offset_;
  float tensor_scale_ = 1;
  float sums_[kOctets][4] = {}, totals_[kOctets][4] = {};
};

template <typename W, int kTiles, int kOctets>
DEVICE void multiply_step(Tile<W, kOctets> (&tiles)[kTiles], const uint8_t* stage,
                          const Inputs (&x)[kChunks][kOctets], const uint16_t* table) {
  using Code = typename W::Code;
  // If a chunk holds several groups, they take turns, with the inputs of the others as zeros.
  constexpr int kParts = W::kGroup < 32 ? 32 / W::kGroup : 1;
  constexpr uint32_t kOnes = pair_of_powers(-kHeadroom);
  constexpr WeightChunk kAllOnes = {{{kOnes, kOnes, kOnes, kOnes}, {kOnes, kOnes, kOnes, kOnes}}};
  const int lane = thread_index() % 32;
  const uint8_t* codes = stage + lane / 4 * W::kStride + lane % 4 * Code::kBits;
  float input_sums[kOctets][4] = {};
  UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
    InputChunk whole[kOctets];
    UNROLL for (int o = 0; o < kOctets; ++o) whole[o] = paired(x[chunk][o]);
    WeightChunk weights[kTiles][Code::kTerms];
    UNROLL for (int i = 0; i < kTiles * Code::kTerms; ++i) {
      const int tile = i / Code::kTerms, term = i % Code::kTerms;
      weights[tile][term] =
          decode_weights<W>(codes + tile * kTileRows * W::kStride + 4 * chunk * Code::kBits,
                            table + (term << Code::kBits));
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      const int group = 32 * chunk / W::kGroup + part;
      InputChunk inputs[kOctets];
      UNROLL for (int o = 0; o < kOctets; ++o) {
        inputs[o] = lane % 4 * kParts / 4 == part ? whole[o] : InputChunk{};
        if constexpr (kIsPresent<typename W::Offset>)
          multiply_chunks(input_sums[o], kAllOnes, inputs[o]);
      }
      UNROLL for (int i = 0; i < kTiles * Code::kTerms; ++i) {
        tiles[i / Code::kTerms].add(weights[i / Code::kTerms][i % Code::kTerms], inputs, group);
      }
      if (32 * (chunk + 1) % W::kGroup == 0) {
        UNROLL for (auto& tile : tiles) tile.end_group(group, input_sums);
        UNROLL for (int i = 0; i < 4 * kOctets; ++i) input_sums[i / 4][i % 4] = 0;
      }
    }
  }
}

// Adds up the warps' sums and each row's terms, from the smallest.
template <typename Result>
DEVICE void write_results(const MatmulJob& job, const BlockTile& block, int outputs) {
  for (int i = thread_index(); i < block.rows * outputs; i += thread_count()) {
    const int row = i / outputs, output = block.first_output + i % outputs;
    if (output >= job.n) continue;
    float sum = 0;
    for (int column = (row + 1) * job.terms - 1; column >= row * job.terms; --column) {
      for (int warp = 0; warp < thread_count() / 32; ++warp) {
        const auto* sums =
            reinterpret_cast<const float*>(dynamic_shared_memory() + warp * job.warp_bytes);
        sum += sums[column * outputs + i % outputs];
      }
    }
    Fields<Result::kBits, 1> result = {};
    result.put(0, Result::code(sum * power_of_two(kHeadroom)));
    result.store(job.y, uint64_t(block.first_row + row) * job.n + output);
  }
}

template <typename W, typename Result, int kTiles, int kOctets, int kStages>
KERNEL(32 * kMaxWarps)
void matmul(const MatmulJob job) {
  using Code = typename W::Code;
  constexpr int kOutputs = kTiles * kTileRows, kStageBytes = kOutputs * W::kStride;
  constexpr int kTableSize = Code::kKind == Kind::kTable ? Code::kTerms << Code::kBits : 1;
  SHARED uint16_t table[kTableSize];

  const BlockTile block = tile_of_block(job, kOutputs);
  if (!block.rows) return;
  const int lane = thread_index() % 32, warps = thread_count() / 32;
  const int warp = shuffle(thread_index() / 32, 0);  // So the compiler knows that lanes agree.
  const int steps = (job.k + kStep - 1) / kStep;
  uint8_t* ring = dynamic_shared_memory() + warp * job.warp_bytes;
  const uint8_t* codes =
      job.codes + (uint64_t(block.matrix) * job.n + block.first_output) * job.row_bytes;
  const auto fetch_codes = [&](int stage, int step) {
    if (step < steps) {
      copy_codes<W, kOutputs>(ring + stage * kStageBytes, codes, job.n - block.first_output,
                              job.row_bytes, step);
    }
    commit_copies();
  };

  for (int stage = 0; stage < kStages; ++stage) fetch_codes(stage, warp + stage * warps);
  Tile<W, kOctets> tiles[kTiles];
  UNROLL for (int i = 0; i < kTiles; ++i) {
    tiles[i].start(job, block.matrix, block.first_output + i * kTileRows);
    tiles[i].fetch_parameters(job, warp);
  }
  if constexpr (Code::kKind == Kind::kTable) {
    for (int i = thread_index(); i < kTableSize; i += thread_count()) table[i] = job.table[i];
    sync_block();
  }
  // Columns past the last one repeat it.
  const uint16_t* columns[kOctets];
  UNROLL for (int o = 0; o < kOctets; ++o) {
    const int column = min(8 * o + lane / 4, block.rows * job.terms - 1);
    columns[o] = job.x + uint64_t(block.first_row * job.terms + column) * job.k;
  }

  for (int step = warp, stage = 0; step < steps; step += warps, stage = (stage + 1) % kStages) {
    UNROLL for (auto& tile : tiles) {
      tile.decode_parameters();
      tile.fetch_parameters(job, step + warps);
    }
    // All of a step's inputs are on their way before the warp waits for its codes.
    Inputs x[kChunks][kOctets] = {};
    const int first = step * kStep + lane % 4 * 8;
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      UNROLL for (int o = 0; o < kOctets; ++o) {
        if (first + 32 * chunk < job.k) x[chunk][o] = Inputs::load(columns[o] + first, 4 * chunk);
      }
    }
    wait_for_copies<kStages - 1>();
    sync_warp();
    multiply_step(tiles, ring + stage * kStageBytes, x, table);
    sync_warp();
    fetch_codes(stage, step + kStages * warps);
  }

  float* sums = reinterpret_cast<float*>(ring);
  UNROLL for (int i = 0; i < kTiles; ++i) tiles[i].store(sums + i * kTileRows, kOutputs);
  sync_block();
  write_results<Result>(job, block, kOutputs);
}
