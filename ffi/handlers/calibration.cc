// The handlers that reduce each group to its extremes.

#include <algorithm>
#include <optional>

#include "handlers/handlers.h"
#include "handlers/workers.h"

namespace jaxquant {
namespace {

// Few enough elements to be still in the first-level cache when they are quantized.
constexpr int64_t kCachedElements = 1 << 12;
constexpr int64_t kTaskElements = 1 << 15;

// Room for each worker's running extremes.
class Accumulators {
 public:
  Accumulators(int workers, int64_t groups)
      : stride_(groups + kSlack), keys_(2 * workers * stride_) {}

  Extremes at(int worker, int64_t first_group) {
    int32_t* low = keys_.data() + 2 * worker * stride_;
    return {low, low + stride_, first_group};
  }

  Extremes cleared(int worker, Range groups) {
    const Extremes extremes = at(worker, groups.begin);
    std::fill_n(extremes.low, groups.end - groups.begin, kNoLow);
    std::fill_n(extremes.high, groups.end - groups.begin, kNoHigh);
    return extremes;
  }

 private:
  int64_t stride_;
  std::vector<int32_t> keys_;
};

// A block row is the shortest run of elements that holds whole groups: one block along the first
// axis that has blocks, with everything after that axis. With tiles of 2 x 3, by group:
//
//   0 0 0 1 1 1   block row 0
//   0 0 0 1 1 1
//   2 2 2 3 3 3   block row 1
//   2 2 2 3 3 3
class BlockRows {
 public:
  explicit BlockRows(const Grouping& grouping) {
    const int axis = grouping.rank > 1 && grouping.axes[0].block == 1 ? 1 : 0;
    axis_ = grouping.axes[axis];
    in_matrix_ = divide_up(axis_.length, axis_.block);
    count_ = in_matrix_ * (axis ? grouping.axes[0].length : 1);
    for (int i = axis + 1; i < grouping.rank; ++i) {
      inner_elements_ *= grouping.axes[i].length;
      groups_ *= divide_up(grouping.axes[i].length, grouping.axes[i].block);
    }
  }

  int64_t count() const { return count_; }
  int64_t elements() const { return axis_.block * inner_elements_; }
  int64_t first_group(int64_t row) const { return row * groups_; }
  int64_t first_element(int64_t row) const {
    return (row / in_matrix_ * axis_.length + row % in_matrix_ * axis_.block) * inner_elements_;
  }

 private:
  Grouping::Axis axis_;
  int64_t in_matrix_, count_, inner_elements_ = 1, groups_ = 1;
};

class Calibration {
 public:
  Calibration(Call& call, const CalibrateJob& job, const QuantizeJob* quantize)
      : kernels_(call.build().kernels),
        workers_(call.pool(), 2 * job.input.size),
        job_(job),
        quantize_(quantize),
        block_rows_(job.grouping) {
    // Enough block rows to fill the vectors that choose the parameters, if they are that small.
    step_ = divide_up(kCachedElements, block_rows_.elements());
    if (step_ > 1) step_ = divide_up(step_, kSlack) * kSlack;
  }

  void run() {
    const bool keeps_workers_busy =
        workers_.count() == 1 || block_rows_.count() >= 2 * workers_.count();
    if (keeps_workers_busy && steps_begin_on_bytes()) return in_one_pass();
    in_two_passes();
  }

 private:
  bool steps_begin_on_bytes() const {
    if (!quantize_) return true;
    const Stream& output = quantize_->output;
    for (int64_t row = 0; bits_of(output.format.type) < 8 && row < block_rows_.count();
         row += step_) {
      const int64_t index = block_rows_.first_element(row);
      if ((output.ragged_row ? index % output.ragged_row : index) * bits_of(output.format.type) % 8)
        return false;
    }
    return true;
  }

  void in_one_pass() {
    Accumulators accumulators(workers_.count(),
                              block_rows_.first_group(std::min(step_, block_rows_.count())));
    const int64_t in_task = divide_up(kTaskElements, step_ * block_rows_.elements()) * step_;
    workers_.run(divide_up(block_rows_.count(), in_task), [&](int64_t task, int worker) {
      const int64_t stop = std::min((task + 1) * in_task, block_rows_.count());
      for (int64_t begin = task * in_task; begin < stop; begin += step_) {
        const int64_t end = std::min(begin + step_, stop);
        const Range elements = {block_rows_.first_element(begin), block_rows_.first_element(end)};
        const Range groups = {block_rows_.first_group(begin), block_rows_.first_group(end)};
        const Extremes extremes = accumulators.cleared(worker, groups);
        kernels_.find_extremes(job_, elements, extremes);
        kernels_.choose_parameters(job_, groups, extremes);
        if (quantize_) kernels_.quantize(*quantize_, elements);
      }
    });
  }

  void in_two_passes() {
    const Range groups = {0, job_.scale.size};
    Accumulators accumulators(workers_.count(), groups.end);
    for (int worker = 0; worker < workers_.count(); ++worker) accumulators.cleared(worker, groups);
    workers_.run_over(job_.input, [&](Range elements, int worker) {
      kernels_.find_extremes(job_, elements, accumulators.at(worker, 0));
    });

    const Extremes merged = accumulators.at(0, 0);
    for (int worker = 1; worker < workers_.count(); ++worker) {
      const Extremes other = accumulators.at(worker, 0);
      for (int64_t i = 0; i < groups.end; ++i) {
        merged.low[i] = std::min(merged.low[i], other.low[i]);
        merged.high[i] = std::max(merged.high[i], other.high[i]);
      }
    }
    workers_.run(1, [&](int64_t, int) { kernels_.choose_parameters(job_, groups, merged); });
    if (quantize_)
      workers_.run_over(quantize_->output,
                        [&](Range elements, int) { kernels_.quantize(*quantize_, elements); });
  }

  const Kernels& kernels_;
  Workers workers_;
  const CalibrateJob& job_;
  const QuantizeJob* quantize_;  // Null if only the parameters are wanted.
  BlockRows block_rows_;
  int64_t step_;  // How many block rows are calibrated at once.
};

// Under Rule::kExtremes, unless the caller says more.
CalibrateJob reduction(Call& call, const Array& input, const Array& first, const Array& second) {
  const Shape blocks = call.blocks(input.of_values().shape),
              groups = group_shape(input.shape, blocks);
  CalibrateJob job = {};
  job.input = input.stream;
  job.grouping = grouping_of(groups, input.shape, blocks);
  job.scale = first.of_shape(groups).stream;
  if (second) job.zero_point = second.of_shape(groups).stream;
  return job;
}

}  // namespace

void handle_extremes(Call& call) {
  const Array input = call.operand(), low = call.result(), high = call.result();
  Calibration(call, reduction(call, input, low.of_type({kF32}), high.of_type({kF32})), nullptr)
      .run();
}

void handle_calibrate(Call& call) {
  const Array input = call.operand(), tensor_scale = call.operand(), random = call.operand();
  const Array scale = call.result(), zero_point = call.result(), output = call.result();
  CalibrateJob job = reduction(call, input, scale, zero_point);
  const Affine affine = call.affine(input.shape, scale, zero_point, tensor_scale);
  const auto largest = call.attribute<xla::ffi::Span<const float>>("largest");
  require(largest.size() == 1, "'largest' must be one number");

  job.rule = call.flag("symmetric") ? Rule::kSymmetric : Rule::kAsymmetric;
  job.codes = call.target_format();
  job.largest = largest[0];
  job.round_up = call.option<bool>("scale_rule", {"floor", "ceil"});
  job.marks_nonfinite = call.has("marks_nonfinite");
  job.tensor_scale = parameter_of(tensor_scale, scale.shape, scale.shape);
  if (zero_point || job.rule == Rule::kAsymmetric) zero_point.of_type({kS8, kU8, kS16, kU16});

  std::optional<QuantizeJob> quantize;
  if (output) quantize = quantize_job(call, input, affine, random, output);
  Calibration(call, job, quantize ? &*quantize : nullptr).run();
}

}  // namespace jaxquant
