// The passes of the decompositions over a block of differences D [tasks][columns].
#pragma once

#include "cpu/passes.h"

namespace subgd {

// sums [tasks][tasks] += D D^T, by working out one triangle. Each thread holds a copy of it.
void gram(const Context& context, const Differences& d, double* sums);

// out [columns][rank] = D^T mixing, with mixing [tasks][rank]; mean [columns] = the mean row of D.
void combine(const Context& context, const Differences& d, const double* mixing, int64_t rank,
             float* out, float* mean);
// The same with sums in float32.
void combine(const Context& context, const Differences& d, const float* mixing, int64_t rank,
             float* out, float* mean);

// product [tasks][rank] = D D^T Q and squares [tasks] = the rows' squared lengths, in float32. Both
// products of a chunk are made while it is in the cache.
void sketch(const Context& context, const Differences& d, const float* Q, int64_t rank,
            float* product, float* squares);

// With `f.rotation` as a plain matrix [rows of B][kept]. cross [kept + tasks][tasks] = the new rows
// times D^T, from sums in float32.
void fold(const Context& context, Fold f, double* cross);

}  // namespace subgd
