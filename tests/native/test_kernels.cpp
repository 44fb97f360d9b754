// Checks every variant that this processor runs, without Python: for emulators and sanitizers.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <numeric>
#include <random>

#include "common/random.h"
#include "cpu/descent.h"
#include "cpu/dispatch.h"
#include "cpu/evaluator.h"
#include "cpu/fleet.h"
#include "cpu/gauss_newton.h"
#include "cpu/jacobians.h"
#include "cpu/products.h"
#include "cpu/systems.h"

using namespace subgd;

namespace {

std::mt19937 generator(0);
int checks = 0;

double uniform() { return std::uniform_real_distribution<double>(-1, 1)(generator); }

void expect_near(double got, double wanted, double tolerance, const char* what) {
  ++checks;
  if (got == wanted || std::abs(got - wanted) <= tolerance) return;
  std::printf("FAILED %s: %.9g, expected %.9g\n", what, got, wanted);
  std::exit(1);
}

double decode_half(Dtype dtype, uint16_t bits) {
  const int width = dtype == Dtype::kFloat16 ? 10 : 7, top = 0x7fff >> width;
  const int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
  const double finite =
      std::ldexp(fraction + (exponent ? 1 << width : 0), std::max(exponent, 1) - top / 2 - width);
  return (bits >> 15 ? -1 : 1) * (exponent < top ? finite : fraction ? NAN : INFINITY);
}

// Random values of any dtype, in an allocation of exactly their size.
struct Array {
  Dtype dtype;
  std::vector<char> bytes;

  Array(Dtype type, int64_t count) : dtype(type), bytes(count * element_size(type)) {
    const int one = dtype == Dtype::kFloat16 ? 0x3c00 : 0x3f80;
    for (int64_t i = 0; i < count; ++i) {
      if (dtype == Dtype::kFloat32) {
        as<float>()[i] = float(uniform());
      } else if (dtype == Dtype::kFloat64) {
        as<double>()[i] = uniform();
      } else if (dtype == Dtype::kInt8) {
        as<int8_t>()[i] = int8_t(127.9 * uniform());
      } else {
        as<uint16_t>()[i] = uint16_t((one - generator() % 1024) | (generator() & 0x8000));
      }
    }
  }

  template <class T>
  T* as() {
    return reinterpret_cast<T*>(bytes.data());
  }

  double operator[](int64_t i) {
    if (dtype == Dtype::kFloat32) return as<float>()[i];
    if (dtype == Dtype::kFloat64) return as<double>()[i];
    if (dtype == Dtype::kInt8) return as<int8_t>()[i];
    return decode_half(dtype, as<uint16_t>()[i]);
  }
};

struct RandomBasis {
  Array values, scales, weights;
  Basis basis;

  RandomBasis(Dtype dtype, int64_t size, int64_t rank)
      : values(dtype, (size + kTile - 1) / kTile * kTile * rank),
        scales(Dtype::kFloat32, (size + kTile - 1) / kTile * rank),
        weights(Dtype::kFloat32, rank),
        basis{values.bytes.data(), scales.as<float>(), dtype, 0, size, rank} {
    basis.unit = float((dtype == Dtype::kInt8 ? 1. / 64 : 1.) / std::sqrt(size));
  }

  double at(int64_t i, int64_t k) {
    const int64_t row = i / kTile * basis.rank + k;
    const double scale = basis.dtype == Dtype::kInt8 ? scales[row] : 1;
    return basis.unit * scale * values[row * kTile + i % kTile];
  }

  // theta - lr V diag(w) V^T g
  std::vector<double> step(std::vector<double> theta, const std::vector<double>& g, double lr) {
    for (int64_t k = 0; k < basis.rank; ++k) {
      double p = 0;
      for (int64_t i = 0; i < basis.size; ++i) p += at(i, k) * g[i];
      for (int64_t i = 0; i < basis.size; ++i) theta[i] -= lr * weights[k] * p * at(i, k);
    }
    return theta;
  }
};

// Tensors of [rows, columns], stored by rows or by columns.
struct Model {
  std::vector<Array> arrays;
  std::vector<std::vector<float>> residuals;
  Segments segments;

  Model(Dtype dtype, bool transposed) {
    const int64_t shapes[][2] = {{1, 1}, {9, 7}, {2, 64}, {0, 3}, {131, 101}, {3, 1}, {40, 40}};
    int64_t size = 0;
    for (const auto& [rows, columns] : shapes) {
      void* data = arrays.emplace_back(dtype, rows * columns).bytes.data();
      float* residual = residuals.emplace_back(rows * columns).data();
      segments.push_back({{size, size + rows * columns},
                          data,
                          dtype,
                          transposed ? 2 : 0,
                          {rows, columns},
                          {1, rows},
                          element_size(dtype) == 2 ? residual : nullptr,
                          0});
      size += rows * columns;
    }
  }

  std::vector<double> flat() {
    std::vector<double> values;
    for (size_t t = 0; t < arrays.size(); ++t) {
      const int64_t rows = segments[t].shape[0], columns = segments[t].shape[1];
      for (int64_t i = 0; i < rows * columns; ++i) {
        const int64_t at = segments[t].axes ? i / columns + i % columns * rows : i;
        values.push_back(arrays[t][at] + residuals[t][i]);
      }
    }
    return values;
  }
};

void test_subgd_step(const Context& context, Dtype storage, Dtype dtype, bool transposed) {
  Model params(dtype, transposed), grads(dtype, !transposed);
  RandomBasis random(storage, params.segments.back().rows.end, 19);
  const std::vector<double> expected = random.step(params.flat(), grads.flat(), 3);
  std::vector<float> coefficients(19);
  subgd_step(context, random.basis, random.weights.as<float>(), grads.segments, params.segments,
             {{3, 0, 0, false, coefficients.data(), nullptr}});
  const std::vector<double> got = params.flat();
  for (size_t i = 0; i < got.size(); ++i) expect_near(got[i], expected[i], 5e-7, "subgd_step");
}

void test_fleet_steps(const Context& context, Dtype storage) {
  const int64_t size = 9001, tasks = 3, rank = 17;
  RandomBasis random(storage, size, rank);
  Array theta(Dtype::kFloat32, tasks * size), grads(Dtype::kFloat32, tasks * size);
  const float rates[tasks] = {2, 0, 0.5};
  const Fleet fleet = {tasks, size, rates, grads.as<float>(), theta.as<float>()};

  Array before = theta;
  std::vector<float> coefficients(tasks * rank), mean(tasks * size), square(tasks * size);
  fleet_subgd_step(context, random.basis, random.weights.as<float>(), fleet, coefficients.data());
  for (int64_t at = 0; at < tasks * size; at += size) {
    const float *x = before.as<float>() + at, *g = fleet.grads + at;
    const auto expected = random.step({x, x + size}, {g, g + size}, rates[at / size]);
    for (int64_t i = 0; i < size; ++i)
      expect_near(theta[at + i], expected[i], 5e-7, "fleet_subgd_step");
  }

  before = theta;
  fleet_adam_step(context, {1, 0.9, 0.999, 1e-3}, 1, fleet, mean.data(), square.data());
  for (int64_t i = 0; i < tasks * size; ++i) {
    const double first_step = rates[i / size] * grads[i] / (std::abs(grads[i]) + 1e-3);
    expect_near(theta[i], before[i] - first_step, 2e-6, "fleet_adam_step");
  }
}

void test_products(const Context& context, Dtype dtype) {
  const int64_t tasks = 29, columns = 5003, stride = columns + 2, rank = 7;
  Array values(dtype, tasks * stride), base(Dtype::kFloat32, columns);
  Array mixing(Dtype::kFloat64, tasks * rank);
  const Differences d = {values.bytes.data(), base.as<float>(), dtype, tasks, columns, stride};
  std::vector<double> D(tasks * columns), sums(tasks * tasks);
  for (int64_t i = 0; i < tasks * columns; ++i) {
    D[i] = float(values[i / columns * stride + i % columns] - base[i % columns]);
  }
  gram(context, d, sums.data());
  for (int64_t i = 0; i < tasks * tasks; ++i) {
    const double *a = &D[i / tasks * columns], *b = &D[i % tasks * columns];
    expect_near(sums[i], std::inner_product(a, a + columns, b, 0.0), 1e-9, "gram");
  }
  std::vector<float> rows(columns * rank), mean(columns);
  combine(context, d, mixing.as<double>(), rank, rows.data(), mean.data());
  for (int64_t i = 0; i < columns * rank; ++i) {
    double combined = 0, total = 0;
    for (int64_t task = 0; task < tasks; ++task) {
      combined += D[task * columns + i / rank] * mixing[task * rank + i % rank];
      total += D[task * columns + i / rank];
    }
    expect_near(rows[i], combined, 1e-6, "combine");
    expect_near(mean[i / rank], total / tasks, 1e-7, "combine's mean");
  }

  // The float32 products, against what the two above gave.
  const std::vector<float> Q(mixing.as<double>(), mixing.as<double>() + tasks * rank);
  std::vector<float> narrow(columns * rank), product(tasks * rank), squares(tasks);
  combine(context, d, Q.data(), rank, narrow.data(), mean.data());
  for (int64_t i = 0; i < columns * rank; ++i) expect_near(narrow[i], rows[i], 1e-5, "combine");
  sketch(context, d, Q.data(), rank, product.data(), squares.data());
  for (int64_t i = 0; i < tasks * rank; ++i) {
    const double* G = &sums[i / rank * tasks];
    double wanted = 0;
    for (int64_t task = 0; task < tasks; ++task) wanted += G[task] * Q[task * rank + i % rank];
    expect_near(product[i] / columns, wanted / columns, 1e-5, "sketch");
    expect_near(squares[i / rank] / columns, G[i / rank] / columns, 1e-5, "sketch's lengths");
  }
  std::vector<float> B(D.begin(), D.end()), U = Q;
  B.resize((tasks + rank) * columns);
  U.resize((tasks + rank) * rank);
  std::vector<double> total(columns), cross((rank + tasks) * tasks);
  const Differences old = {B.data(), nullptr, Dtype::kFloat32, tasks + rank, columns, columns};
  fold(context, {old, d, B.data(), U.data(), rank, total.data()}, cross.data());
  for (int64_t i = 0; i < columns * rank; ++i) {
    expect_near(B[i % rank * columns + i / rank], rows[i], 1e-5, "fold's rows");
    expect_near(total[i / rank] / tasks, mean[i / rank], 1e-6, "fold's sum");
  }
  for (int64_t i = 0; i < tasks * tasks; ++i) {
    expect_near(cross[rank * tasks + i] / columns, sums[i] / columns, 1e-5, "fold");
  }
}

// With C = J J^T + v I, the residuals of the ridge solution are v C^-1 (y - J center). That gives
// the evidence's squares, and the eigenvalues give its determinant.
void test_systems(const Context& context, int64_t m, int64_t r) {
  const int64_t k = std::min(m, r);
  const double v = 0.3;
  Array J(Dtype::kFloat32, m * r), y(Dtype::kFloat64, m), center(Dtype::kFloat64, r);
  std::vector<double> s(k), vectors(k * k), x(r), Jx(m), product(m * 3);
  const Systems systems = {
      {J.as<float>(), m, r, s.data(), vectors.data(), y.as<double>(), center.as<double>()}, 1};
  double evidence, expected = 0;
  fleet_spectra(context, systems, s.data(), vectors.data());
  fleet_ridge(context, systems, &v, x.data(), Jx.data());
  fleet_evidence(context, systems, &v, 1, &evidence);
  for (int64_t j = 0; j < r; ++j) {
    double slope = v * (x[j] - center[j]);
    for (int64_t i = 0; i < m; ++i) slope -= J[i * r + j] * (y[i] - Jx[i]);
    expect_near(slope, 0, 1e-10, "the slope at fleet_ridge's solution");
  }
  Array B(Dtype::kFloat32, r * 3);
  thin_product(context, J.as<float>(), m, r, B.as<float>(), 3, product.data());
  for (int64_t i = 0; i < m; ++i) {
    double fitted = 0, left = y[i], last = 0;
    for (int64_t j = 0; j < r; ++j) {
      fitted += J[i * r + j] * x[j];
      left -= J[i * r + j] * center[j];
      last += J[i * r + j] * B[j * 3 + 2];
    }
    expect_near(Jx[i], fitted, 1e-10, "fleet_ridge");
    expect_near(product[i * 3 + 2], last, 1e-5, "thin_product");
    expected -= (left * (y[i] - Jx[i]) / v + (i < k ? std::log1p(s[i] / v) : 0)) / 2;
  }
  expect_near(evidence, expected, 1e-9, "fleet_evidence");
}

// The indexed outputs must be among the network's outputs, and the Jacobians their slopes.
void test_indexed_outputs(const Kernels& kernels, const Network& network, const float* base) {
  const int64_t samples = 5, steps = 18, rank = 3, count = 21, width = network.inputs;
  const int64_t output_steps = network.last_step_only ? 1 : steps;
  Array inputs(Dtype::kFloat32, samples * steps * width);
  Array directions(Dtype::kFloat32, network.size * rank);
  const Samples x = {inputs.as<float>(), samples, steps, width, steps * width, width, 1};
  std::vector<float> z(rank), all(samples * output_steps * 2), J(count * rank);
  const Subspace subspace = {base, directions.as<float>(), rank};
  IndexedOutputs request = {x, {}};
  for (int64_t i = 0; i < count; ++i) request.indices.push_back(generator() % all.size());

  Team team(1, [](int64_t) {});
  const auto outputs_at = [&](int64_t direction, float distance) {
    std::vector<float> outputs(count);
    z[direction] = distance;
    fleet_indexed_outputs(kernels, team, network, subspace, {request}, z.data(), outputs.data());
    z[direction] = 0;
    return outputs;
  };
  const Task task = {x, {all.data(), samples, output_steps, 2, output_steps * 2, 2, 1}};
  fleet_forward(kernels, team, network, {task}, base, nullptr);
  fleet_jacobians(kernels, team, network, subspace, {request}, z.data(), J.data());
  const std::vector<float> middle = outputs_at(0, 0);
  for (int64_t k = 0; k < rank; ++k) {
    const float h = 1.f / 1024;
    const std::vector<float> above = outputs_at(k, h), below = outputs_at(k, -h);
    for (int64_t i = 0; i < count; ++i) {
      expect_near(middle[i], all[request.indices[i]], 0, "fleet_indexed_outputs");
      expect_near(J[i * rank + k], (above[i] - below[i]) / (2 * h), 1e-2, "fleet_jacobians");
    }
  }

  // With almost no noise, a fit must find the z that made its targets.
  const std::vector<float> made = outputs_at(1, 0.01f);
  const std::vector<double> targets(made.begin(), made.end()), precisions(count, 1e10);
  std::vector<double> found(rank), f(middle.begin(), middle.end()), ones(3, 1), results(2);
  int64_t counts[3];
  const Observations seen = {request, targets.data(), precisions.data(), f.data(), 1, count};
  const NoiseArrays noise = {1, 1, &ones[0], &ones[1], &ones[2]};
  fleet_gauss_newton(kernels, team, network,
                     {subspace,
                      LikelihoodKind::kSquared,
                      {seen},
                      noise,
                      1,
                      20,
                      1e-3,
                      found.data(),
                      &results[0],
                      &results[1],
                      &counts[0],
                      &counts[1],
                      &counts[2]});
  for (int64_t k = 0; k < rank; ++k)
    expect_near(found[k], k == 1 ? 0.01 : 0, 1e-4, "fleet_gauss_newton");
}

void test_activations(const Kernels& kernels) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const std::function<double(double)> exact[] = {
      [](double x) { return std::max(x, 0.); },
      [](double x) { return std::tanh(x); },
      sigmoid,
      [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; },
      [&](double x) { return x * sigmoid(std::sqrt(8 / M_PI) * (x + .044715 * x * x * x)); },
      [&](double x) { return x * sigmoid(x); }};
  std::vector<float> x(1024), y(x.size()), slopes(x.size());
  for (float& value : x) value = float(12 * uniform());
  x[0] = NAN;
  for (int kind = 0; kind < 6; ++kind) {
    kernels.activate(Activation(kind), 0, x.data(), x.size(), y.data(), slopes.data());
    expect_near(std::isnan(y[0]), 1, 0, "an activation of NaN");
    for (size_t i = 1; i < x.size(); ++i) {
      expect_near(y[i], exact[kind](x[i]), 5e-7 * std::max(1.f, x[i]), "an activation");
    }
  }
}

// Every kind of layer in one network. Its gradient must be the slope of its loss, and a descent
// must take that step.
void test_network(const Kernels& kernels) {
  const int64_t samples = 19, steps = 18;
  int64_t size = 0;
  const auto next = [&](int64_t count) { return (size += count) - count; };
  const auto linear = [&](int64_t in, int64_t out) {
    return LayerSpec{LayerKind::kLinear, in, out, next(in * out), next(out)};
  };
  const auto activation = [](int64_t width, Activation kind) {
    return LayerSpec{
        LayerKind::kActivation, width, width, kAbsent, kAbsent, kAbsent, kAbsent, kind};
  };
  LayerSpec euler = {LayerKind::kEuler, 3, 2}, dropout = {LayerKind::kDropout, 5, 5};
  euler.states = 2, euler.inner = 3, euler.dt = .1f, dropout.rate = .3;
  const LayerSpec layers[] = {linear(2, 3),
                              euler,
                              linear(5, 9),
                              activation(9, Activation::kTanh),
                              linear(9, 2),
                              {LayerKind::kLstm, 2, 5, next(40), next(20), next(100), next(20)},
                              {LayerKind::kLastStep, 5, 5},
                              dropout,
                              linear(5, 17),
                              activation(17, Activation::kGelu),
                              linear(17, 2)};
  const Network network = {layers, int64_t(std::size(layers)), 2, 2, size, nullptr, true, true};
  Array base(Dtype::kFloat32, size), x(Dtype::kFloat32, samples * steps * 2);
  Array y(Dtype::kFloat32, samples * 2);
  const Task task = {{x.as<float>(), samples, steps, 2, 2 * steps, 2, 1},
                     {y.as<float>(), samples, 1, 2, 2, 0, 1}};
  const Loss loss = {LossKind::kSquared, 1, 1, 0};

  Team team(2, [](int64_t) {});
  Evaluator evaluator(kernels, network, team);
  std::vector<float> gradient(gradient_capacity(network));
  const auto loss_at = [&](float* into) {
    return evaluator.loss(loss, base.as<float>(), {task, nullptr, samples}, mix(7, 0), into);
  };
  loss_at(gradient.data());
  for (int64_t i = 0; i < size; i += 7) {
    const float middle = base.as<float>()[i], h = 1.f / 128;
    base.as<float>()[i] = middle + h;
    const double above = loss_at(nullptr);
    base.as<float>()[i] = middle - h;
    expect_near(gradient[i], (above - loss_at(nullptr)) / (2 * h), 1e-3, "a network's gradient");
    base.as<float>()[i] = middle;
  }

  test_indexed_outputs(kernels, network, base.as<float>());
  test_indexed_outputs(kernels, {layers + 8, 3, 5, 2, size, nullptr, false, false},
                       base.as<float>());

  const Task tasks[] = {task, task};
  const float rates[] = {.01f, .02f};
  float losses[6];
  int64_t keys[] = {7, 7}, taken[2], diverged[2];
  std::vector<float> theta(2 * size);
  fleet_descent(kernels, team,
                {network,
                 loss,
                 base.as<float>(),
                 Rule::kSgd,
                 {},
                 nullptr,
                 {1, 0, 0, 0, 0, 1e6, 0, 0, 0},
                 {2, tasks, nullptr, rates, keys, nullptr, theta.data(), nullptr, nullptr, nullptr,
                  losses, taken, diverged, 0, 0}});
  for (int64_t i = 0; i < 2 * size; ++i) {
    expect_near(theta[i], base[i % size] - rates[i / size] * gradient[i % size], 2e-7,
                "fleet_descent");
  }
}

// Every 16-bit value widens exactly, and everything between two of them rounds to nearest even.
void test_conversions(const Kernels& kernels, Dtype dtype) {
  std::vector<uint16_t> bits(1 << 16);
  std::vector<float> wide(bits.size());
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = uint16_t(i);
  kernels.widen(dtype, bits.data(), bits.size(), wide.data());
  for (size_t i = 0; i < bits.size(); ++i) {
    const double wanted = decode_half(dtype, bits[i]);
    expect_near(std::isnan(wanted) ? std::isnan(wide[i]) : wide[i], std::isnan(wanted) ? 1 : wanted,
                0, "widen");
  }
  for (const double share : {0.0, 0.25, 0.5, 0.75}) {
    std::vector<uint16_t> rounded(bits.size());
    std::vector<float> change(bits.size());
    const auto gap = [&](size_t i) {  // past the largest value, that of its binade
      const size_t low = std::isfinite(decode_half(dtype, uint16_t(i + 1))) ? i : i - 1;
      return decode_half(dtype, uint16_t(low + 1)) - decode_half(dtype, uint16_t(low));
    };
    for (size_t i = 0; i < bits.size(); ++i) change[i] = float(wide[i] + share * gap(i));
    kernels.add_rounded(dtype, rounded.data(), rounded.size(), change.data());
    for (size_t i = 0; i < bits.size(); ++i) {
      if (!std::isfinite(wide[i])) continue;
      const bool up = share > 0.5 || (share == 0.5 && i % 2);
      expect_near(decode_half(dtype, rounded[i]), decode_half(dtype, uint16_t(i + up)), 0, "round");
    }
  }
}

// Every member is a pointer or a positive int64_t, so reading the table as words covers new ones.
void test_table_is_filled(const Kernels& kernels) {
  uint64_t members[sizeof(Kernels) / sizeof(uint64_t)];
  static_assert(sizeof(members) == sizeof(Kernels));
  std::memcpy(members, &kernels, sizeof(members));
  for (size_t i = 0; i < std::size(members); ++i) {
    if (members[i]) continue;
    std::printf("FAILED: member %zu of Kernels, counted from 0, is not filled\n", i);
    std::exit(1);
  }
}

}  // namespace

int main() {
  for (const Variant& variant : variants()) {
    test_table_is_filled(*variant.kernels);
    if (!variant.supported) {
      std::printf("%s: only compiled\n", variant.kernels->name);
      continue;
    }
    checks = 0;
    test_activations(*variant.kernels);
    test_network(*variant.kernels);
    test_systems({*variant.kernels, 1}, 27, 101);
    test_systems({*variant.kernels, 1}, 99, 26);
    test_conversions(*variant.kernels, Dtype::kFloat16);
    test_conversions(*variant.kernels, Dtype::kBFloat16);
    for (Dtype storage : {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16, Dtype::kInt8}) {
      if (storage != Dtype::kInt8) test_products({*variant.kernels, 2}, storage);
      test_fleet_steps({*variant.kernels, 2}, storage);
      for (Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat64}) {
        test_subgd_step({*variant.kernels, 1}, storage, dtype, false);
        test_subgd_step({*variant.kernels, 3}, storage, dtype, true);
      }
    }
    std::printf("%s: %d values right\n", variant.kernels->name, checks);
  }
}
