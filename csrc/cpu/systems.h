// The ops of least squares. subgd_fast/reference/ops.py gives the equations.
#pragma once

#include "cpu/passes.h"

namespace subgd {

// One for each task. Each array of `first` goes on with those of the other tasks.
struct Systems {
  System first;
  int64_t tasks;

  int64_t size() const { return std::min(first.rows, first.columns); }
  System operator[](int64_t task) const;
};

// Reads only J. The `s` of a task whose J is not finite are NaN.
void fleet_spectra(const Context& context, const Systems& systems, double* s, double* vectors);
void fleet_ridge(const Context& context, const Systems& systems, const double* strengths, double* x,
                 double* Jx);
void fleet_evidence(const Context& context, const Systems& systems, const double* variances,
                    int64_t count, double* logs);

// X [rows][terms] times B [terms][columns], for few columns. Summed in float32.
void thin_product(const Context& context, const float* X, int64_t rows, int64_t terms,
                  const float* B, int64_t columns, double* product);

}  // namespace subgd
