// Layers in an order in which each follows its operands. The last gives the output.
#pragma once

#include "cpu/layers.h"

namespace subgd {

class Graph {
 public:
  // `size` is that of theta. Deltas are worked out where trained weights, or the caller, need them.
  Graph(const LayerSpec* specs, int64_t count, int64_t size, bool wants_input);

  // Returns where the output will be. The input may be overwritten if it is `disposable`.
  Slices connect(Pass& pass, Slices input, bool disposable);
  // Returns where the input's delta will be, of which only the first `wanted` features count.
  Slices connect_back(Pass& pass, Slices delta, int64_t wanted);

  void forward(Pass& pass, Range block) const {
    for (const Node& node : nodes_) node.layer->forward(pass, node.steps_in(pass, block));
  }

  // Calls then(layer, steps) as soon as a layer's deltas are there, and still in the cache.
  template <class Then>
  void backward(Pass& pass, Range block, const Then& then) const {
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      const Range range = node->steps_in(pass, block);
      if (!node->needs_delta) continue;
      const Range given = node->ends_steps ? Range{pass.steps - 1, block.end} : range;
      if (node->deltas.size() > 1) add_up(pass, *node, node->layer->spec.outputs, given);
      if (range.begin >= range.end) continue;
      node->layer->propagate(pass, range);
      then(*node->layer, range);
    }
    if (input_.deltas.size() > 1) add_up(pass, input_, wanted_, block);
  }

  // `input` may be empty, for zeros. Returns where the output's tangents will be.
  Slices connect_tangents(const Tangents& tangents, Slices input);

  void carry(const Tangents& tangents, Range block) const {
    for (const Node& node : nodes_) {
      const Range range = node.steps_in(tangents.pass, block);
      if (node.needs_delta && range.begin < range.end) node.layer->carry(tangents, range);
    }
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Node& node : nodes_) {
      if (node.needs_delta) visit(*node.layer);
    }
  }

 private:
  struct Value {
    int readers = 0;
    bool needs_delta = false;
    std::vector<Slices> deltas;  // one from each reader. The first gets their sum
  };

  struct Node : Value {
    std::unique_ptr<Layer> layer;
    int64_t source = 0, other = 0;  // indices, or kInput, or kNone
    bool ends_steps = false, on_last_step = false;

    Range steps_in(const Pass& pass, Range block) const {
      return {on_last_step ? pass.steps - 1 : block.begin, block.end};
    }
  };

  static constexpr int64_t kInput = -1, kNone = -2;

  Value& value(int64_t index) { return index == kInput ? input_ : nodes_[index]; }
  static void add_up(const Pass& pass, const Value& value, int64_t features, Range range);

  std::vector<Node> nodes_;
  Value input_;
  int64_t wanted_ = 0;
  Buffer zeros_;
};

}  // namespace subgd
