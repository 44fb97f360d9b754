// Each feature of x numbers a row of the weights, and y holds those rows one after another.
#pragma once

#include <cmath>

#include "cpu/layers.h"

namespace subgd::ops {

class Embedding : public Layer {
 public:
  using Layer::Layer;

  bool gives_y_away() const override { return true; }

  // As a cast to an integer would give it, or kAbsent if the table has no such row.
  static int64_t row_for(const LayerSpec& spec, float value) {
    return value > -1 && value < float(spec.rows) ? int64_t(value) : kAbsent;
  }

  void forward(Pass& pass, Range range) override {
    const float* table = pass.weights(spec.weight);
    for_each_lookup(pass, range, pass.width, [&](int64_t t, int64_t row, int64_t at) {
      float* to = y.at(t) + at;
      for (int64_t i = 0; i < size(); ++i)
        to[i * pass.width] = row == kAbsent ? NAN : table[row * size() + i];
    });
  }

  void propagate(Pass&, Range) override { std::fill_n(d_x.data, d_x.stride * (d_x.wrap + 1), 0.f); }

  void accumulate(Pass& pass, Range range) override {
    float* gradient = pass.gradient_of(spec.weight);
    for_each_lookup(pass, range, gradient ? pass.rows : 0, [&](int64_t t, int64_t row, int64_t at) {
      if (row == kAbsent || row == spec.padding) return;
      const float* from = d_y.at(t) + at;
      for (int64_t i = 0; i < size(); ++i) gradient[row * size() + i] += from[i * pass.width];
    });
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    uses.push_back({spec.weight, size(), 1, d_y, x, spec.inputs, &spec});
  }

  void carry(const Tangents& tangents, Range range) override {
    const float* directions = tangents.directions_of(spec.weight);
    const int64_t count = size() * tangents.width;
    for (int64_t t = range.begin; t < range.end; ++t) {
      for (int64_t i = 0; i < spec.inputs; ++i) {
        const int64_t row = row_for(spec, tangents.values(x).at(t)[i * tangents.pass.width]);
        float* to = t_y.at(t) + i * count;
        const bool moves = directions && row != kAbsent && row != spec.padding;
        moves ? std::copy_n(directions + row * count, count, to) : std::fill_n(to, count, 0.f);
      }
    }
  }

 private:
  int64_t size() const { return spec.outputs / spec.inputs; }

  // Calls body(step, row of the table, the offset of its first feature in y).
  template <class Body>
  void for_each_lookup(const Pass& pass, Range range, int64_t lanes, Body body) const {
    for (int64_t t = range.begin; t < range.end; ++t) {
      for (int64_t i = 0; i < spec.inputs; ++i) {
        for (int64_t lane = 0; lane < lanes; ++lane) {
          body(t, row_for(spec, x.at(t)[i * pass.width + lane]), i * size() * pass.width + lane);
        }
      }
    }
  }
};

}  // namespace subgd::ops
