// Attention with an online softmax: each panel of rows visits the tiles that it can see, and keeps
// for each row the largest score so far, the total of its weights, and its weighted sums of values.
//
// With many rows, each has a lane. Queries, scores and sums are then held transposed, the softmax
// never crosses lanes, and keys and values are broadcast from a tile that all panels of a task
// share. With few rows, the lanes run along the lines of a tile, which are used as they are
// decoded.

#include <cfloat>
#include <new>

#include "kernels/attention/exponential.h"
#include "kernels/attention/rows.h"
#include "kernels/attention/tile.h"

namespace jaxquant::JQ_BUILD {
namespace {

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");

enum class Pass {
  kQuick,
  // A hidden value has the weight 0, but 0 times NaN is NaN. This pass clears such values.
  kGuarded,
  // The plain formula, guarded, with `fill` for masked scores and nothing skipped.
  kUnhidden
};

struct Panel {
  int64_t head, count;
  Head keys, values;
  Row* rows;
  Range span;
  Rows queries, sums;  // Transposed if there are many rows.
  float largest[kPanelRows], total[kPanelRows];
};

// What a panel has gathered from some positions: in each row the sums, the largest score and the
// total weight.
struct Partial : Rows {
  static int64_t stride_for(const AttentionJob& job) { return padded(job.values.depth) + kGranule; }
  float& largest(int64_t row) const { return (*this)[row][stride - 2]; }
  float& total(int64_t row) const { return (*this)[row][stride - 1]; }
};

int64_t panel_height(const AttentionJob& job) {
  return has_few_rows(job) ? job.rows.size : kPanelRows;
}

Partial partial_of(const AttentionJob& job, int64_t panel, int64_t part) {
  const int64_t stride = Partial::stride_for(job);
  return {{job.partials + (panel * job.parts + part) * panel_height(job) * stride, stride}};
}

// The places of a task's arrays in its scratch memory, in floats.
struct ScratchLayout {
  static constexpr int64_t floats_for(int64_t bytes) { return padded(ceil_div(bytes, 4)); }

  explicit ScratchLayout(const AttentionJob& job) {
    const int64_t height = panel_height(job);
    values = TileReader::scratch_floats(job.keys);
    scores = values + TileReader::scratch_floats(job.values);
    staged = scores + kTilePositions * kPanelRows;
    panels = staged + kPanelRows * max(padded(job.keys.depth),
                                       max(Partial::stride_for(job), kTilePositions));
    rows = floats_for(sizeof(Panel));
    queries = rows + floats_for(height * sizeof(Row));
    sums = queries + height * padded(job.keys.depth);
    panel_size = sums + height * padded(job.values.depth);
  }

  int64_t values, scores, staged, panels;   // The keys' reader comes first.
  int64_t rows, queries, sums, panel_size;  // Within each panel.
};

// What the rows of a panel see of one tile.
struct Sight {
  int64_t tile;
  Range positions;  // They begin at a multiple of kGranule.
  bool is_biased, is_partial;
  PositionSet of_row[kPanelRows];
};

class Task {
 public:
  Task(const AttentionJob& job, uint8_t* scratch)
      : job_(job),
        has_few_rows_(has_few_rows(job)),
        layout_(job),
        scratch_(reinterpret_cast<float*>(scratch)),
        keys_(job.keys, scratch_),
        values_(job.values, scratch_ + layout_.values),
        scores_{scratch_ + layout_.scores, kTilePositions},
        staged_(scratch_ + layout_.staged) {}

  int64_t attend(Range panels, int64_t part) {
    const int64_t begin = tile_of(job_.span.begin) + part * job_.part_length;
    const Range within = intersection({begin, begin + job_.part_length}, job_.span);
    for (int64_t i = 0; i < length_of(panels); ++i) open(i, panels.begin + i, within);
    sweep({0, length_of(panels)}, Pass::kQuick);
    for (int64_t i = 0; i < length_of(panels); ++i) {
      if (!has_finite_sums(panel(i))) sweep({i, i + 1}, Pass::kGuarded);
      const Partial partial = job_.parts > 1 ? partial_of(job_, panels.begin + i, part) : staged();
      save(panel(i), partial);
      if (job_.parts == 1) finish(i, partial);
    }
    return tiles_read_;
  }

  int64_t merge(int64_t index) {
    open(0, index, {});
    const Partial merged = staged();
    const int64_t depth = padded(job_.values.depth);
    for (int64_t row = 0; row < panel(0).count; ++row) {
      float largest = -FLT_MAX;
      for (int64_t part = 0; part < job_.parts; ++part)
        largest = max(largest, partial_of(job_, index, part).largest(row));
      std::memset(merged[row], 0, merged.stride * sizeof(float));
      merged.largest(row) = largest;
      for (int64_t part = 0; part < job_.parts; ++part) {
        const Partial partial = partial_of(job_, index, part);
        const F32 weight = exp(splat(partial.largest(row) - largest));
        merged.total(row) += weight[0] * partial.total(row);
        for (int64_t j = 0; j < depth; j += kLanes) {
          float* const sums = merged[row] + j;
          store(sums, multiply_add(weight, load<F32>(partial[row] + j), load<F32>(sums)));
        }
      }
    }
    finish(0, merged);
    return tiles_read_;
  }

 private:
  float* memory_of(int64_t slot) const {
    return scratch_ + layout_.panels + slot * layout_.panel_size;
  }
  Panel& panel(int64_t slot) const { return *reinterpret_cast<Panel*>(memory_of(slot)); }
  Partial staged() const { return {{staged_, Partial::stride_for(job_)}}; }

  // Setting a panel up.

  void open(int64_t slot, int64_t index, Range within) {
    float* const memory = memory_of(slot);
    Panel& panel = *new (memory) Panel;
    panel.head = quotient(index, panels_per_head(job_));
    const int64_t first = (index - panel.head * panels_per_head(job_)) * kPanelRows;
    const Offsets at = locate(job_.heads, panel.head);
    panel.count = min(kPanelRows, job_.rows.size - first);
    panel.keys = head_at(job_.keys, at.of[Offsets::kKeyCodes], at.of[Offsets::kKeyParameters],
                         at.of[Offsets::kKeyIndex]);
    panel.values = head_at(job_.values, at.of[Offsets::kValueCodes],
                           at.of[Offsets::kValueParameters], at.of[Offsets::kValueIndex]);
    panel.rows = reinterpret_cast<Row*>(memory + layout_.rows);
    panel.span = {};
    for (int64_t i = 0; i < panel.count; ++i) {
      const Row& row = *new (panel.rows + i) Row(job_, at, first + i);
      if (i == 0 || !row.sees_the_same_as(panel.rows[i - 1]))
        panel.span = row.widened(job_, panel.span, within);
    }
    panel.queries = {memory + layout_.queries,
                     has_few_rows_ ? padded(job_.keys.depth) : kPanelRows};
    panel.sums = {memory + layout_.sums, has_few_rows_ ? padded(job_.values.depth) : kPanelRows};
    if (!is_empty(panel.span)) read_queries(panel);
  }

  void read_queries(const Panel& panel) const {
    const Type type = job_.query.format.type;
    const Coder coder(job_.query.format);
    const int64_t depth = job_.keys.depth, bytes = bits_of(type) / 8;
    const Rows rows = has_few_rows_ ? panel.queries : Rows{staged_, padded(depth)};
    for (int64_t i = 0; i < panel.count; ++i) {
      const uint8_t* const source = job_.query.data + panel.rows[i].query * bytes;
      for (int64_t j = 0; j < depth; j += kLanes) {
        F32 some;
        if (job_.query_stride == 1 && j + kLanes <= depth) {
          some = coder.read(type, source, j);
        } else {
          uint8_t gathered[sizeof(F32)] = {};
          for (int64_t l = 0; l < min<int64_t>(kLanes, depth - j); ++l)
            std::memcpy(gathered + l * bytes, source + (j + l) * job_.query_stride * bytes, bytes);
          some = coder.read(type, gathered, 0);
        }
        store(rows[i] + j, first_lanes(some * job_.scale, depth - j));
      }
    }
    if (has_few_rows_) return;
    std::memset(rows[panel.count], 0, (kPanelRows - panel.count) * rows.stride * sizeof(float));
    copy_transposed(rows, panel.count, depth, panel.queries);
  }

  // Visiting tiles.

  // Tiles are the outer loop, so that panels of one head share them, and so that heads which lie
  // side by side in memory are read together.
  void sweep(Range slots, Pass pass) {
    pass_ = pass;
    Range span = {};
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      Panel& panel = this->panel(slot);
      span = hull(span, panel.span);
      std::memset(panel.sums.data, 0, (layout_.panel_size - layout_.sums) * sizeof(float));
      for (int64_t i = 0; i < kPanelRows; ++i) panel.largest[i] = -FLT_MAX, panel.total[i] = 0;
    }
    Sight sight;
    for (int64_t tile = tile_of(span.begin); tile < span.end; tile += kTilePositions) {
      const Range whole =
          intersection({span.begin & -kGranule, span.end}, {tile, tile + kTilePositions});
      looks_ahead_ =
          tile + kTilePositions < (has_few_rows_ && job_.parts > 1 ? job_.span : span).end;
      for (int64_t slot = slots.begin, decoded_head = -1; slot < slots.end; ++slot) {
        Panel& panel = this->panel(slot);
        if (!look(panel, tile, sight)) continue;
        if (has_few_rows_) {
          ++tiles_read_;
          visit_with_few_rows(panel, sight);
          continue;
        }
        if (panel.head != decoded_head) {
          ++tiles_read_, decoded_head = panel.head;
          decode(panel, whole);
        }
        visit_with_many_rows(panel, sight, sight.positions.begin - whole.begin);
      }
    }
  }

  // Returns whether there is anything to see.
  bool look(const Panel& panel, int64_t tile, Sight& sight) const {
    const PositionSet inside = set_of(panel.span, tile);
    if (!inside) return false;
    const bool hides = pass_ != Pass::kUnhidden;
    sight.tile = tile;
    sight.is_biased = job_.bias && !hides;
    PositionSet by_any = hides ? 0 : inside, by_all = inside, set = 0;
    for (int64_t i = 0; i < panel.count; ++i) {
      const Row& row = panel.rows[i];
      if (i == 0 || !row.sees_the_same_as(panel.rows[i - 1]))
        set =
            inside & (hides ? row.visible(job_, tile, sight.is_biased) : row.unmasked(job_, tile));
      sight.of_row[i] = set, by_any |= set, by_all &= set;
    }
    sight.positions = range_of(by_any, tile);
    sight.positions.begin &= -kGranule;
    sight.is_partial = by_all != set_of(sight.positions, tile);
    return by_any;
  }

  float hidden_score() const { return pass_ == Pass::kUnhidden ? job_.fill : -kInfinity; }
  JQ_INLINE F32 capped(F32 score) const { return tanh(score / job_.soft_cap) * job_.soft_cap; }

  // A guarded pass clears NaN and inf, and notes the positions that had any.
  void decode_values(Range positions) {
    value_lines_ = values_.decode();
    nonfinite_ = 0;
    for (int64_t i = 0; pass_ != Pass::kQuick && i < values_.lines(); ++i) {
      for (int64_t j = 0; j < values_.columns(); ++j) {
        if (__builtin_isfinite(value_lines_[i][j])) continue;
        value_lines_[i][j] = 0;
        const int64_t position = positions.begin + (job_.values.is_transposed ? j : i);
        nonfinite_ |= PositionSet{1} << position % kTilePositions;
      }
    }
  }

  void spoil_rows_that_see_nonfinite(Panel& panel, const Sight& sight) const {
    for (int64_t i = 0; nonfinite_ && i < panel.count; ++i) {
      if (pass_ == Pass::kUnhidden || (sight.of_row[i] & nonfinite_)) panel.total[i] = kNan;
    }
  }

  // Few rows. `scores_` has a row for each.

  void visit_with_few_rows(Panel& panel, const Sight& sight) {
    keys_.open(panel.keys, sight.positions, looks_ahead_);
    values_.open(panel.values, sight.positions, looks_ahead_);
    keys_.multiply_few(panel.queries, panel.count, job_.keys.is_transposed, scores_, false,
                       nullptr);
    for (int64_t i = 0; i < panel.count; ++i) weigh_row(panel, i, sight);
    if (pass_ != Pass::kQuick) decode_values(sight.positions);
    values_.multiply_few(scores_, panel.count, !job_.values.is_transposed, panel.sums, true,
                         pass_ != Pass::kQuick ? &value_lines_ : nullptr);
    spoil_rows_that_see_nonfinite(panel, sight);
  }

  void weigh_row(Panel& panel, int64_t i, const Sight& sight) const {
    const auto [begin, end] = sight.positions;
    float* const scores = scores_[i];
    F32 top = splat(panel.largest[i]);
    for (int64_t j = 0; j < end - begin; j += kLanes) {
      F32 score = load<F32>(scores + j);
      if (job_.soft_cap) score = capped(score);
      if (sight.is_biased) score += panel.rows[i].bias_from(job_, begin + j);
      if (sight.is_partial) {
        const U32 set = splat(uint32_t(sight.of_row[i] >> (begin + j - sight.tile)));
        score = (set >> U32(lane_numbers()) & 1) != 0 ? score : splat(hidden_score());
      }
      if (end - begin - j < kLanes)
        score = lane_numbers() < int32_t(end - begin - j) ? score : splat(-kInfinity);
      store(scores + j, score);
      top = max(score, top);
    }
    const float largest = reduce(top, [](F32 a, F32 b) { return max(a, b); });
    F32 total = {};
    for (int64_t j = 0; j < end - begin; j += kLanes) {
      const F32 weight = exp(load<F32>(scores + j) - largest);
      store(scores + j, weight);
      total += weight;
    }
    const F32 decay = exp(splat(panel.largest[i] - largest));
    for (int64_t j = 0; j < job_.values.depth; j += kLanes)
      store(panel.sums[i] + j, load<F32>(panel.sums[i] + j) * decay);
    panel.largest[i] = largest;
    panel.total[i] = panel.total[i] * decay[0] + reduce_add(total);
  }

  // Many rows. `scores_` has a row for each position.

  void decode(const Panel& panel, Range positions) {
    keys_.open(panel.keys, positions, looks_ahead_);
    values_.open(panel.values, positions, looks_ahead_);
    key_lines_ = keys_.decode();
    decode_values(positions);
  }

  // A decoded tile as (positions x depth), without its first `skipped` positions.
  static Strided by_position(const Cache& cache, Rows lines, int64_t skipped) {
    if (cache.is_transposed) return {lines.data + skipped, 1, lines.stride};
    return {lines[skipped], lines.stride, 1};
  }

  void visit_with_many_rows(Panel& panel, const Sight& sight, int64_t skipped) {
    const int64_t count = length_of(sight.positions);
    multiply<kMR>(by_position(job_.keys, key_lines_, skipped), panel.queries,
                  {count, job_.keys.depth, panel.count, scores_, false});
    if (job_.soft_cap) cap_scores(panel, count);
    if (sight.is_biased) add_biases(panel, sight.positions);
    for (int64_t row = 0; row < panel.count; row += kLanes) {
      if (sight.is_partial) hide_scores(panel, row, sight);
      weigh_scores(panel, row, count);
    }
    const Strided values = by_position(job_.values, value_lines_, skipped);
    multiply<kMR>({values.data, values.column_stride, values.row_stride}, scores_,
                  {job_.values.depth, count, panel.count, panel.sums, true});
    spoil_rows_that_see_nonfinite(panel, sight);
  }

  void cap_scores(const Panel& panel, int64_t count) const {
    for (int64_t j = 0; j < count; ++j) {
      for (int64_t row = 0; row < panel.count; row += kLanes)
        store(scores_[j] + row, capped(load<F32>(scores_[j] + row)));
    }
  }

  void add_biases(const Panel& panel, Range positions) const {
    const Rows biases = {staged_, kTilePositions}, scores = scores_;
    for (int64_t i = 0; i < ceil_to(panel.count, kLanes); ++i) {
      for (int64_t j = 0; j < length_of(positions); j += kLanes) {
        store(biases[i] + j,
              i < panel.count ? panel.rows[i].bias_from(job_, positions.begin + j) : F32{});
      }
    }
    for_each_transposed(biases, panel.count, length_of(positions),
                        [&](int64_t j, int64_t row, F32 bias) {
                          store(scores[j] + row, load<F32>(scores[j] + row) + bias);
                        });
  }

  // This and the next take a vector of rows.
  void hide_scores(const Panel& panel, int64_t row, const Sight& sight) const {
    uint32_t halves[2][kLanes] = {};
    for (int64_t i = 0; i < min<int64_t>(kLanes, panel.count - row); ++i) {
      const PositionSet set = sight.of_row[row + i] >> (sight.positions.begin - sight.tile);
      halves[0][i] = uint32_t(set), halves[1][i] = uint32_t(set >> 32);
    }
    const F32 hidden = splat(hidden_score());
    float* scores = scores_.data + row;
    for (int64_t j = 0, count = length_of(sight.positions); j < count; ++j, scores += kPanelRows) {
      const I32 is_seen = (load<U32>(halves[j >> 5]) & 1u << (j & 31)) != 0;
      store(scores, is_seen ? load<F32>(scores) : hidden);
    }
  }

  void weigh_scores(Panel& panel, int64_t row, int64_t count) const {
    const Rows scores = {scores_.data + row, kPanelRows},
               sums = {panel.sums.data + row, kPanelRows};
    const F32 before = load<F32>(panel.largest + row);
    // Four chains hide the latency of `max`.
    F32 tops[4] = {before, before, before, before};
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) {
      JQ_UNROLL for (int l = 0; l < 4; ++l) tops[l] = max(load<F32>(scores[j + l]), tops[l]);
    }
    for (; j < count; ++j) tops[0] = max(load<F32>(scores[j]), tops[0]);
    const F32 largest = max(max(tops[0], tops[1]), max(tops[2], tops[3]));

    F32 total = {};
    for (j = 0; j < count; ++j) {
      const F32 weight = exp(load<F32>(scores[j]) - largest);
      store(scores[j], weight);
      total += weight;
    }
    const F32 decay = exp(before - largest);
    store(panel.largest + row, largest);
    store(panel.total + row, multiply_add(load<F32>(panel.total + row), decay, total));
    if (!any(largest != before)) return;
    for (int64_t i = 0, depth = job_.values.depth; i < depth; ++i)
      store(sums[i], load<F32>(sums[i]) * decay);
  }

  // Finishing.

  bool has_finite_sums(const Panel& panel) const {
    I32 largest = {};
    for (int64_t i = 0; i < layout_.panel_size - layout_.sums; i += kLanes)
      largest = max(largest, magnitude_bits(load<F32>(panel.sums.data + i)));
    return !any(largest >= kInfinityBits);
  }

  void save(const Panel& panel, Partial partial) const {
    const int64_t depth = padded(job_.values.depth);
    if (!has_few_rows_) copy_transposed(panel.sums, depth, panel.count, partial);
    for (int64_t i = 0; i < panel.count; ++i) {
      if (has_few_rows_) std::memcpy(partial[i], panel.sums[i], depth * sizeof(float));
      partial.largest(i) = panel.largest[i], partial.total(i) = panel.total[i];
    }
  }

  void finish(int64_t slot, Partial partial) {
    Panel& panel = this->panel(slot);
    const Coder coder(job_.output.format);
    uint64_t faint_rows = 0;
    for (int64_t i = 0; i < panel.count; ++i) {
      if (panel.rows[i].is_padding) {
        // All its scores are `fill`, and its result is 0.
        partial.largest(i) = job_.fill, partial.total(i) = float(job_.positions);
        std::memset(partial[i], 0, job_.values.depth * sizeof(float));
      } else if (partial.largest(i) <= kFaintScore) {
        faint_rows |= uint64_t{1} << i;
        continue;
      }
      write(panel.rows[i], partial, i, coder);
    }
    if (!faint_rows) return;

    panel.span = {0, job_.positions};
    read_queries(panel);
    sweep({slot, slot + 1}, Pass::kUnhidden);
    save(panel, partial);
    for (int64_t i = 0; i < panel.count; ++i) {
      if (faint_rows >> i & 1) write(panel.rows[i], partial, i, coder);
    }
  }

  void write(const Row& row, Partial partial, int64_t i, const Coder& coder) const {
    const Type type = job_.output.format.type;
    const int64_t depth = job_.values.depth, bytes = bits_of(type) / 8;
    uint8_t* const target = job_.output.data + row.output * bytes;
    const float total = partial.total(i), reciprocal = 1 / total;
    if (job_.residual) job_.residual[row.residual] = partial.largest(i) + __builtin_logf(total);
    for (int64_t j = 0; j < depth; j += kLanes) {
      const F32 some = load<F32>(partial[i] + j) * reciprocal;
      if (job_.output_stride == 1 && j + kLanes <= depth) {
        coder.write(type, target, j, some);
        continue;
      }
      uint8_t encoded[sizeof(F32)];
      coder.write(type, encoded, 0, some);
      for (int64_t l = 0; l < min<int64_t>(kLanes, depth - j); ++l)
        std::memcpy(target + (j + l) * job_.output_stride * bytes, encoded + l * bytes, bytes);
    }
  }

  const AttentionJob& job_;
  const bool has_few_rows_;
  const ScratchLayout layout_;
  float* const scratch_;
  TileReader keys_, values_;
  const Rows scores_;
  float* const staged_;  // Queries, biases or sums on their way through a transposition.

  Pass pass_ = Pass::kQuick;
  bool looks_ahead_ = false;
  Rows key_lines_ = {}, value_lines_ = {};
  PositionSet nonfinite_ = 0;
  int64_t tiles_read_ = 0;
};

int64_t partial_bytes(const AttentionJob& job) {
  return panel_height(job) * Partial::stride_for(job) * sizeof(float);
}

int64_t scratch_bytes(const AttentionJob& job, int64_t panels) {
  const ScratchLayout layout(job);
  return (layout.panels + panels * layout.panel_size) * sizeof(float);
}

Range visible_span(const AttentionJob& job) {
  Range span = {};
  Row previous(job, {}, 0);
  for (int64_t head = 0; head < job.heads.size; ++head) {
    const Offsets at = locate(job.heads, head);
    for (int64_t i = 0; i < job.rows.size; ++i) {
      const Row row(job, at, i);
      if (head + i == 0 || !row.sees_the_same_as(previous))
        span = row.widened(job, span, {0, job.positions});
      previous = row;
    }
  }
  return is_empty(span) ? Range{} : span;
}

int64_t attend(const AttentionJob& job, Range panels, int64_t part, uint8_t* scratch) {
  return Task(job, scratch).attend(panels, part);
}

int64_t merge(const AttentionJob& job, int64_t panel, uint8_t* scratch) {
  return Task(job, scratch).merge(panel);
}

}  // namespace

extern const AttentionKernels kAttention;
const AttentionKernels kAttention = {partial_bytes, scratch_bytes, visible_span, attend, merge};

}  // namespace jaxquant::JQ_BUILD
