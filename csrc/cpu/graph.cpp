#include "cpu/graph.h"

#include "cpu/ops/activation.h"
#include "cpu/ops/affine.h"
#include "cpu/ops/dropout.h"
#include "cpu/ops/embedding.h"
#include "cpu/ops/gru.h"
#include "cpu/ops/linear.h"
#include "cpu/ops/lstm.h"
#include "cpu/ops/mix.h"
#include "cpu/ops/multiply.h"
#include "cpu/ops/normalize.h"
#include "cpu/ops/state_space.h"
#include "cpu/ops/steps.h"

namespace subgd {
namespace {

// An op with a graph inside needs the size of theta.
template <class Op>
std::unique_ptr<Layer> make(const LayerSpec& spec, [[maybe_unused]] int64_t size) {
  if constexpr (std::is_constructible_v<Op, const LayerSpec&, int64_t>) {
    return std::make_unique<Op>(spec, size);
  } else {
    return std::make_unique<Op>(spec);
  }
}

#define SUBGD_MAKER(name, Class) make<ops::Class>,
constexpr decltype(&make<ops::Linear>) kMakers[] = {SUBGD_FOR_EACH_OP(SUBGD_MAKER)};
#undef SUBGD_MAKER

bool has_trained_weights(const LayerSpec& layer, int64_t size) {
  const auto trains = [size](int64_t place) { return place != kAbsent && place < size; };
  return std::any_of(&layer, &layer + 1 + layer.inner, [&](const LayerSpec& s) {
    const bool in_table =
        s.kind == LayerKind::kAffine && std::any_of(s.table, s.table + s.table_size, trains);
    return trains(s.weight) || trains(s.bias) || trains(s.hidden_weight) || trains(s.hidden_bias) ||
           in_table;
  });
}

}  // namespace

Graph::Graph(const LayerSpec* specs, int64_t count, int64_t size, bool wants_input) {
  input_.needs_delta = wants_input;
  for (const LayerSpec* spec = specs; spec < specs + count; spec += 1 + spec->inner) {
    Node node;
    const int64_t index = nodes_.size();
    node.layer = kMakers[int(spec->kind)](*spec, size);
    node.source = index - spec->source, node.other = spec->other ? index - spec->other : kNone;
    node.needs_delta = has_trained_weights(*spec, size);
    node.ends_steps = spec->kind >= LayerKind::kLastStep;
    for (const int64_t operand : {node.source, node.other}) {
      if (operand == kNone) continue;
      ++value(operand).readers;
      node.needs_delta |= value(operand).needs_delta;
      if (operand != kInput)
        node.on_last_step = nodes_[operand].on_last_step || nodes_[operand].ends_steps;
    }
    nodes_.push_back(std::move(node));
  }
}

Slices Graph::connect(Pass& pass, Slices input, bool disposable) {
  const auto slices = [&](int64_t index) {
    return index == kInput ? input : nodes_[index].layer->y;
  };
  for (Node& node : nodes_) {
    Layer& layer = *node.layer;
    layer.x = slices(node.source);
    if (node.other != kNone) layer.other = slices(node.other);
    layer.owns_x = value(node.source).readers == 1 &&
                   (node.source == kInput ? disposable : nodes_[node.source].layer->gives_y_away());
    layer.connect(pass);
  }
  return nodes_.back().layer->y;
}

Slices Graph::connect_back(Pass& pass, Slices delta, int64_t wanted) {
  wanted_ = wanted;
  input_.deltas.clear();
  for (Node& node : nodes_) node.deltas.clear();
  nodes_.back().deltas.push_back(delta);
  const auto features = [&](int64_t operand, int64_t all) {
    if (operand == kNone || !value(operand).needs_delta) return int64_t(0);
    return operand == kInput ? wanted : all;
  };
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    if (!node->needs_delta) continue;
    Layer& layer = *node->layer;
    layer.d_y = node->deltas[0];
    layer.wanted = features(node->source, layer.spec.inputs);
    layer.other_wanted = features(node->other, layer.spec.other_inputs);
    layer.connect_back(pass);
    if (layer.wanted) value(node->source).deltas.push_back(layer.d_x);
    if (layer.other_wanted) value(node->other).deltas.push_back(layer.d_other);
  }
  return input_.deltas.empty() ? Slices{} : input_.deltas[0];
}

Slices Graph::connect_tangents(const Tangents& tangents, Slices input) {
  int64_t widest = 0;
  for (const Node& node : nodes_)
    widest = std::max({widest, node.layer->spec.inputs, node.layer->spec.outputs});
  const Slices zeros = {zeros_.zeros(widest * tangents.width), 0, 0};
  const auto slices = [&](int64_t index) {
    return !value(index).needs_delta ? zeros : index == kInput ? input : nodes_[index].layer->t_y;
  };
  for (Node& node : nodes_) {
    Layer& layer = *node.layer;
    layer.t_x = slices(node.source), layer.x_moves = value(node.source).needs_delta;
    if (node.other != kNone) layer.t_other = slices(node.other);
    if (node.needs_delta) layer.connect_tangents(tangents);
  }
  return slices(nodes_.size() - 1);
}

void Graph::add_up(const Pass& pass, const Value& value, int64_t features, Range range) {
  for (int64_t t = range.begin; t < range.end; ++t) {
    float* sum = value.deltas[0].at(t);
    for (size_t i = 1; i < value.deltas.size(); ++i) {
      pass.kernels.add_scaled(sum, 1, value.deltas[i].at(t), features * pass.width, sum);
    }
  }
}

}  // namespace subgd
