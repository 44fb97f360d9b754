// Networks, losses and schedules from the dicts of subgd_fast/backends/networks.py. Whatever would
// let a kernel leave its arrays is refused here, for every device.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "common/descent.h"
#include "python/errors.h"

namespace subgd {

namespace py = pybind11;

class CheckedNetwork {
 public:
  CheckedNetwork(const py::list& layers, int64_t size, int64_t frozen_count);

  CheckedNetwork(const CheckedNetwork&) = delete;

  int64_t frozen_count() const { return frozen_count_; }
  Network with(const float* frozen) const;
  // Without a loss, the targets have the shape of the outputs.
  void check_task(const Task& task, const Loss* loss) const;

 private:
  void check_place(int64_t place, int64_t count, bool optional) const;
  void check_layer(int64_t index) const;
  // Returns the last of these layers, and whether only the last step is left of its output.
  std::pair<const LayerSpec*, bool> check_graph(int64_t first, int64_t count, int64_t inputs) const;

  std::vector<LayerSpec> layers_;
  std::vector<std::vector<int64_t>> tables_;  // to which the layers point
  int64_t frozen_count_;
  Network network_;
};

Loss read_loss(const py::dict& loss);
Rule read_rule(const std::string& name);
Schedule read_schedule(const py::dict& schedule);

// Sets `records` and `score_count`, and checks what a schedule needs of the tasks.
void size_runs(const Schedule& schedule, const std::vector<Task>& tasks,
               const std::vector<Task>& held_out, bool has_shuffles, Runs& runs);

}  // namespace subgd
