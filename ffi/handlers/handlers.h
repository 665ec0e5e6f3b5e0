// The handlers. Each reads its arrays in the order of its plan's operands and results.
#pragma once

#include "handlers/call.h"

namespace jaxquant {

void handle_cast(Call& call);
void handle_quantize(Call& call);
void handle_tangent(Call& call);
void handle_dequantize(Call& call);
void handle_requantize(Call& call);
void handle_extremes(Call& call);
void handle_calibrate(Call& call);
void handle_matmul(Call& call);
void handle_integer_matmul(Call& call);
void handle_binary_matmul(Call& call);
void handle_convolution(Call& call);
void handle_epilogue(Call& call);
void handle_attention(Call& call);

// For tests, of the latest attention: how many pieces its work could be shared in, and how many
// tiles of keys it read.
const char* latest_attention_counts();

// Calibration may go on to quantize.
QuantizeJob quantize_job(Call& call, const Array& input, const Affine& affine, const Array& random,
                         const Array& output, const Array& tangent = {});

}  // namespace jaxquant
