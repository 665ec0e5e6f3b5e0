// Formats, from the rows of six integers that describe them.
#pragma once

#include "kernels/jobs.h"
#include "xla/ffi/api/ffi.h"

namespace jaxquant {

constexpr size_t kFormatRow = 6;

// The tables of a codebook or a trellis are left for the caller to attach.
Format parse_format(const int64_t* row);

void fill_codebook(xla::ffi::Span<const float> entries, xla::ffi::Span<const float> edges,
                   CodebookTables& tables);
void fill_trellis(xla::ffi::Span<const int8_t> table, int bits, CodebookTables& tables);

// XLA packs its narrow types, though it reports a byte for each element.
int element_bits(xla::ffi::DataType dtype);

}  // namespace jaxquant
