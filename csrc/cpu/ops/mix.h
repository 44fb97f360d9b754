// Sums of runs of one or two operands' features: a sum, a difference, a slice, a concatenation, a
// mean, padding, or the patches of a convolution.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Mix : public Layer {
 public:
  explicit Mix(const LayerSpec& spec) : Layer(spec) {
    std::vector<bool> in_y(spec.outputs), in_x(spec.inputs), in_other(spec.other_inputs);
    for (int64_t i = 0; i < spec.table_size; i += 4) {
      const MixRun run = {spec.table[i], spec.table[i + 1], spec.table[i + 2], spec.table[i + 3]};
      add(forward_[run.is_other], in_y, run.to, run.from, run.count);
      add(backward_[run.is_other], run.is_other ? in_other : in_x, run.from, run.to, run.count);
    }
    clear_rest(forward_[0], in_y), clear_rest(backward_[0], in_x),
        clear_rest(backward_[1], in_other);
  }

  bool gives_y_away() const override { return true; }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      move(pass, forward_[0], spec.scale, x.at(t), y.at(t));
      if (spec.other) move(pass, forward_[1], spec.other_scale, other.at(t), y.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      if (wanted) move(pass, backward_[0], spec.scale, d_y.at(t), d_x.at(t));
      if (other_wanted) move(pass, backward_[1], spec.other_scale, d_y.at(t), d_other.at(t));
    }
  }

  void carry(const Tangents& tangents, Range range) override {
    const auto kernel = tangents.pass.kernels.move;
    for (int64_t t = range.begin; t < range.end; ++t) {
      kernel(forward_[0].data(), forward_[0].size(), spec.scale, t_x.at(t), tangents.width,
             t_y.at(t));
      kernel(forward_[1].data(), forward_[1].size(), spec.other_scale, t_other.at(t),
             tangents.width, t_y.at(t));
    }
  }

 private:
  // A feature's first term overwrites it, so that nothing has to be cleared beforehand. The runs of
  // x come before the others.
  static void add(std::vector<Move>& moves, std::vector<bool>& written, int64_t to, int64_t from,
                  int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const Move::Kind kind = written[to + i] ? Move::kAdd : Move::kCopy;
      i&& moves.back().kind == kind ? void(++moves.back().count)
                                    : moves.push_back({to + i, from + i, 1, kind});
      written[to + i] = true;
    }
  }

  static void clear_rest(std::vector<Move>& moves, const std::vector<bool>& written) {
    for (int64_t i = 0; i < int64_t(written.size()); ++i) {
      if (!written[i]) moves.push_back({i, 0, 1, Move::kClear});
    }
  }

  static void move(const Pass& pass, const std::vector<Move>& moves, float scale, const float* from,
                   float* to) {
    pass.kernels.move(moves.data(), moves.size(), scale, from, pass.width, to);
  }

  std::vector<Move> forward_[2], backward_[2];  // for x, and for the other operand
};

}  // namespace subgd::ops
