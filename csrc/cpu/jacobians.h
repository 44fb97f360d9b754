// The derivatives of chosen outputs along the directions of a subspace.
#pragma once

#include "cpu/indexed_outputs.h"

namespace subgd {

// One thread's. It takes a backward pass for each output, a lane to each, or carries the tangents
// of all directions forward, whichever is less work.
class Differentiator {
 public:
  Differentiator(const Kernels& kernels, const Network& network, Team& team,
                 const Directions& directions);

  // `results` is [indices][rank].
  void run(const float* theta, const IndexedOutputs& task, float* results);

 private:
  // Of a row, which is a sequence or, where steps do not interact, one step of one.
  struct Output {
    int64_t row, step, feature;
    float* result;
  };

  void locate(const IndexedOutputs& task, float* results);
  // For backward passes. Returns their multiply-adds.
  double assign_lanes();
  // Each lane gets up to `turns` outputs of one row.
  void split(int64_t turns);
  // Calls body(lanes, their number) once their values are kept.
  void for_each_chunk(const float* theta, const Samples& inputs,
                      const std::function<void(const Range*, int64_t)>& body);
  void carry(const Range* lanes);
  void backward(const Range* lanes, int64_t rows, int64_t turn);
  void add_gradients(const WeightUse& use, Range units, Range steps, float* sums) const;
  void project_rows(const WeightUse& use, Range steps, int64_t rows);
  void project_at_once(const WeightUse& use, int64_t rows);
  void project(const float* sums, int64_t place, int64_t count, int64_t rows);

  const Kernels& kernels_;
  const Network& network_;
  Evaluator evaluator_;
  const float* const directions_;
  const int64_t rank_, padded_, most_;
  const double work_;
  const std::vector<float> ones_;  // the input of a bias
  struct {
    Buffer totals, sums;
  } buffers_;
  float* const totals_;  // [lanes][padded]
  int64_t width_ = 0;
  std::vector<Output> outputs_;
  std::vector<Range> lanes_;  // each lane's range of `outputs_`
};

// The tasks have equally many indices. `rows` is [tasks][that many][rank].
void fleet_jacobians(const Kernels& kernels, Team& team, const Network& network,
                     const Subspace& subspace, const std::vector<IndexedOutputs>& tasks,
                     const float* z, float* rows);

}  // namespace subgd
