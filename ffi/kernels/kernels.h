// The entry points of one build.
#pragma once

#include "kernels/jobs.h"

namespace jaxquant::JQ_BUILD {

void cast(const CastJob& job, Range range);
void quantize(const QuantizeJob& job, Range range);
void dequantize(const DequantizeJob& job, Range range);
void find_extremes(const CalibrateJob& job, Range elements, Extremes extremes);
void choose_parameters(const CalibrateJob& job, Range groups, Extremes extremes);
void requantize(const RequantizeJob& job, Range range);

}  // namespace jaxquant::JQ_BUILD
