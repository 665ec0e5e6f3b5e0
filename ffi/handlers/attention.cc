// Attention. Each array's axes are named by letters, as in an einsum:
//
//   t  the queries' positions      d  the depth of queries and keys      #  an axis that is indexed
//   s  the keys' positions         e  the depth of values
//
// Any other letter is a batch axis, and so is each leading axis without a letter. An array that
// lacks an axis, or has the length 1 along it, is broadcast.

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "handlers/formats.h"
#include "handlers/handlers.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

namespace ffi = xla::ffi;

// Reading the call.

// An array with a letter for each axis. Leading axes take the letters from 1 on.
struct Labelled : Array {
  std::string letters;
  int64_t unit = 1;  // The stride of the last axis.

  Labelled(const Array& array, std::string_view named) : Array(array) {
    for (const char letter : named) {
      require(letter == '#' || (letter > ' ' && named.find(letter) == named.rfind(letter)),
              "each axis of an array must have a letter of its own");
    }
    if (!array) return;
    require(named.size() <= shape.size() && shape.size() < kMaxAxes,
            "an array must have an axis for each of its letters, and under 32 in all");
    for (size_t i = named.size(); i < shape.size(); ++i) letters += char(letters.size() + 1);
    letters += named;
  }

  int64_t length(char letter) const {
    const size_t axis = letters.find(letter);
    return axis == letters.npos ? 1 : shape[axis];
  }

  int64_t stride_at(size_t axis, int64_t full_length) const {
    if (axis == letters.npos || shape[axis] == 1) return 0;
    require(shape[axis] == full_length, "axes with one letter must have one length, or 1");
    return unit * product(shape.begin() + axis + 1, shape.end());
  }
  int64_t stride(char letter, int64_t full_length) const {
    return stride_at(letters.find(letter), full_length);
  }

  template <class T>
  T* data(Type type) const {
    return *this ? reinterpret_cast<T*>(of_type({type}).stream.data) : nullptr;
  }
};

// The operands and attributes of the keys or the values.
class CacheOperands {
 public:
  const std::string_view named;  // The letters, without those of leading axes.
  Labelled codes, scale, zero_point, tensor_scale, index;

  CacheOperands(Call& call, const std::string& name)
      : named(call.attribute<std::string_view>(name + "_axes")),
        codes(call.operand(), named),
        scale(call.operand(), named),
        zero_point(call.operand(), named),
        tensor_scale(call.operand(), named),
        index(call.operand(), "#") {
    require(!tensor_scale, "a tensor scale must be folded into the scales");
    const auto row = call.attribute<ffi::Span<const int64_t>>(name + "_layout");
    require(row.size() == kFormatRow + 3, "a cache's layout must have nine numbers");
    format_ = parse_format(row.begin());
    require(!is_trellis(format_.type), "a cache may not have trellis codes");
    padding_ = row[kFormatRow];
    position_block_ = row[kFormatRow + 1], depth_block_ = row[kFormatRow + 2];
    const int bits = bits_of(format_.type);
    require(codes && !named.empty() && bits && bits_of(codes.type()) == std::max(bits, 8),
            "stored codes must have an axis, and their format's width");
    require(0 <= padding_ && padding_ < divide_up(8, bits), "the padding must be less than a byte");
    if (codec_of(format_.type) == Codec::kCodebook) {
      fill_codebook(call.attribute<ffi::Span<const float>>(name + "_entries"),
                    call.attribute<ffi::Span<const float>>(name + "_edges"), codebook_);
      format_.codebook = &codebook_;
    }
    if (scale) scale.of_type({kF32, kF16, kBF16, kF8, kE8M0});
    if (zero_point) zero_point.of_shape(scale.shape);
    require(!zero_point || (scale && bits_of(zero_point.type()) >= 8),
            "a zero point needs a scale, and may not be packed");
    require(!scale || scale.shape.size() == codes.shape.size(),
            "a parameter must have the rank of its array");
    codes.unit = bits_of(codes.type()) / 8;
  }

  // In codes.
  int64_t length(char letter) const {
    if (letter != named.back()) return codes.length(letter);
    return codes.shape.back() * codes.unit * 8 / bits_of(format_.type) - padding_;
  }

  Cache describe(char depth) const {
    Cache cache = {};
    cache.codes = {codes.stream.data, format_, 0, 0};
    cache.scale = scale.stream, cache.zero_point = zero_point.stream;
    cache.has_offset = zero_point && !is_integer(zero_point.type());
    require(named.find('s') != named.npos && named.find(depth) != named.npos,
            "keys and values must have positions and a depth");
    cache.is_transposed = named.find('s') > named.find(depth);
    cache.depth = length(depth);
    require(cache.depth > 0 && length('s') > 0, "no array may be empty");
    const char lines = cache.is_transposed ? depth : 's',
               columns = cache.is_transposed ? 's' : depth;
    cache.line_bytes = codes.stride(lines, length(lines));
    cache.across_lines = step(lines), cache.along_line = step(columns);
    if (columns != named.back()) {
      require(bits_of(format_.type) >= 8, "codes may be packed only along positions or depth");
      cache.column_bytes = codes.stride(columns, length(columns));
    }

    cache.index = index.data<const int32_t>(kS32);
    for (size_t axis = 0; axis < codes.shape.size(); ++axis) {
      if (codes.letters[axis] != '#') continue;
      require(cache.indexed_count < kMaxIndexedAxes, "at most four axes may be indexed");
      const int64_t count = codes.shape[axis];
      cache.indexed[cache.indexed_count++] = {count, codes.stride_at(axis, count),
                                              scale ? scale.stride_at(axis, count) : 0};
    }
    require(cache.indexed_count == (index ? index.length('#') : 0),
            "there must be an index for each indexed axis");
    return cache;
  }

 private:
  Cache::Step step(char letter) const {
    const int64_t groups = scale.length(letter);
    const int64_t block = groups == 1     ? length(letter)
                          : letter == 's' ? position_block_
                                          : depth_block_;
    require(block > 0 && groups == divide_up(length(letter), block),
            "a parameter's shape must fit its array's groups");
    return {block, scale.stride(letter, groups)};
  }

  Format format_;
  CodebookTables codebook_;
  int64_t padding_, position_block_, depth_block_;
};

// Sorts the output's axes into those along which keys and values change, and the rest. The queries'
// positions come outermost, so that the rows of a panel see nearly the same keys.
void nest_loops(AttentionJob& job, const Labelled& output,
                std::initializer_list<const Labelled*> arrays) {
  job.heads.rank = job.rows.rank = 0, job.heads.size = job.rows.size = 1;
  std::string letters(output.letters.rbegin(), output.letters.rend());
  std::stable_partition(letters.begin(), letters.end(), [](char letter) { return letter != 't'; });
  for (const char letter : letters) {
    LoopNest::Axis axis = {output.length(letter), {}};
    if (letter == 'e' || axis.length == 1) continue;
    require(letter != 's' && letter != 'd' && letter != '#',
            "the output may have only batch axes, t and e");
    int64_t* stride = axis.strides.of;
    for (const Labelled* array : arrays) *stride++ = array->stride(letter, axis.length);
    axis.strides.of[Offsets::kQueryPosition] = letter == 't';
    const bool is_head = std::any_of(axis.strides.of, axis.strides.of + Offsets::kQuery,
                                     [](int64_t step) { return step != 0; });
    LoopNest& nest = is_head ? job.heads : job.rows;
    nest.axes[nest.rank++] = axis, nest.size *= axis.length;
  }
}

// Sharing the work.

// Up to this many rows, it pays to read their masks before the work is shared.
constexpr int64_t kMostRowsScanned = 1024;

// With few panels, the positions are cut so that 64 threads have work. That changes the order of
// the sums, so it must not depend on how many threads there are.
void cut_positions(const AttentionKernels& kernels, AttentionJob& job, int64_t panels) {
  const int64_t wanted = divide_up(has_few_rows(job) ? 128 : 64, panels);
  const int64_t fewest_tiles = has_few_rows(job) ? 2 : 4;
  const bool scans = wanted > 1 && job.heads.size * job.rows.size <= kMostRowsScanned;
  job.span = scans ? kernels.visible_span(job) : Range{0, job.positions};
  const int64_t tiles = divide_up(job.span.end, kTilePositions) - job.span.begin / kTilePositions;
  const int64_t tiles_per_part = std::max(tiles / wanted, fewest_tiles);
  job.part_length = tiles_per_part * kTilePositions;
  job.parts = std::max<int64_t>(divide_up(tiles, tiles_per_part), 1);
}

// Each thread keeps its own, since faulting memory in again would cost more than one token's work.
class KeptMemory {
 public:
  // Null if there is none to be had.
  uint8_t* at_least(int64_t bytes) {
    if (bytes > capacity_) {
      lines_.reset(new (std::nothrow) Line[bytes / sizeof(Line) + 1]);
      capacity_ = lines_ ? bytes : 0;
    }
    return reinterpret_cast<uint8_t*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

thread_local KeptMemory kept_scratch, kept_partials;
std::atomic<int64_t> latest_shares, latest_tiles;

void attend(ffi::ThreadPool* pool, const AttentionKernels& kernels, AttentionJob& job) {
  const int64_t panels = job.heads.size * panels_per_head(job);
  cut_positions(kernels, job, panels);
  const int64_t partial_bytes = panels * job.parts * kernels.partial_bytes(job);
  if (job.parts > 1) {
    job.partials = reinterpret_cast<float*>(kept_partials.at_least(partial_bytes));
    if (!job.partials) throw std::bad_alloc();
  }

  const int64_t elements =
      job.heads.size * length_of(job.span) * (job.keys.depth + job.values.depth);
  const Workers workers(pool, elements * (1 + job.rows.size / 8));
  // Panels of one task share decoded tiles, or read neighbouring heads together.
  const int64_t together =
      std::clamp<int64_t>(panels * job.parts / (4 * workers.count()), 1,
                          std::min<int64_t>(has_few_rows(job) ? 8 : 4, panels));
  const int64_t groups = divide_up(panels, together), bytes = kernels.scratch_bytes(job, together);

  std::atomic<bool> out_of_memory = false;
  std::atomic<int64_t> tiles = 0;
  const auto run = [&](const Workers& team, int64_t tasks, auto task) {
    team.run(tasks, [&](int64_t index, int) {
      if (uint8_t* scratch = kept_scratch.at_least(bytes)) {
        tiles.fetch_add(task(index, scratch), std::memory_order_relaxed);
      } else {
        out_of_memory = true;
      }
    });
    if (out_of_memory) throw std::bad_alloc();
  };
  run(workers, groups * job.parts, [&](int64_t index, uint8_t* scratch) {
    // Under a causal mask the last panels take longest, so they start first.
    const int64_t first = (groups - 1 - index / job.parts) * together;
    return kernels.attend(job, {first, std::min(first + together, panels)}, index % job.parts,
                          scratch);
  });
  if (job.parts > 1) {
    run(Workers(pool, partial_bytes / sizeof(float)), panels,
        [&](int64_t panel, uint8_t* scratch) { return kernels.merge(job, panel, scratch); });
  }
  latest_shares.store(panels * job.parts, std::memory_order_relaxed);
  latest_tiles.store(tiles, std::memory_order_relaxed);
}

}  // namespace

void handle_attention(Call& call) {
  const auto operand = [&](std::string_view axes) {
    return Labelled(call.operand(), call.attribute<std::string_view>(axes));
  };
  const Labelled query = operand("query_axes");
  const CacheOperands keys(call, "key"), values(call, "value");
  const Labelled bias = operand("bias_axes"), mask = operand("mask_axes");
  const Labelled query_lengths = operand("lengths_axes"), key_lengths = operand("lengths_axes");
  const Labelled output(call.result().of_values(), call.attribute<std::string_view>("output_axes"));
  const Labelled residual(call.result(), call.attribute<std::string_view>("residual_axes"));

  AttentionJob job;
  job.positions = keys.length('s');
  job.keys = keys.describe('d'), job.values = values.describe('e');
  require(values.length('s') == job.positions && output.length('e') == job.values.depth,
          "the values must have the keys' positions, and the output's depth");
  job.query = query.of_values().stream, job.output = output.stream;
  job.query_stride = query.stride('d', job.keys.depth);
  job.output_stride = output.stride('e', job.values.depth);
  job.residual = residual.data<float>(kF32);
  job.bias = bias.data<const float>(kF32), job.bias_stride = bias.stride('s', job.positions);
  job.mask = mask.data<const uint8_t>(kBool), job.mask_stride = mask.stride('s', job.positions);
  job.query_lengths = query_lengths.data<const int32_t>(kS32);
  job.key_lengths = key_lengths.data<const int32_t>(kS32);
  nest_loops(job, output,
             {&keys.codes, &keys.scale, &keys.index, &values.codes, &values.scale, &values.index,
              &query, &output, &residual, &bias, &mask, &query_lengths, &key_lengths});

  const auto window = call.attribute<ffi::Span<const int32_t>>("window");
  const auto numbers = call.attribute<ffi::Span<const float>>("scale_cap_fill");
  require(window.size() == 2 && numbers.size() == 3 && numbers[2] <= kHighestFill,
          "attention needs two ends of a window, a scale, a cap, and a fill of at most -8192");
  job.left = window[0], job.right = window[1];
  job.scale = numbers[0], job.soft_cap = numbers[1], job.fill = numbers[2];
  attend(call.pool(), call.build().attention, job);
}

const char* latest_attention_counts() {
  thread_local std::string counts;
  counts = std::to_string(latest_shares) + " " + std::to_string(latest_tiles);
  return counts.c_str();
}

}  // namespace jaxquant
