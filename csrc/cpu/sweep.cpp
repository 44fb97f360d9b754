#include "cpu/sweep.h"

#include <cstring>

namespace subgd {
namespace {

// Whole tiles of contiguous float32 go to the kernels as they lie. Everything else is staged
// through a buffer of this many values, which stays in the first-level cache.
constexpr int64_t kStage = 16 * kTile;

// Float32 lanes are folded into doubles this often, so the error does not grow with n.
constexpr int64_t kTilesPerFold = 256;

int64_t round_down(int64_t x) { return x / kTile * kTile; }

Range intersect(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

bool is_direct(const Segment& segment) {
  return segment.dtype == Dtype::kFloat32 && segment.axes == 0;
}

float* direct_address(const Segment& segment, int64_t row) {
  return static_cast<float*>(segment.data) + (row - segment.rows.begin);
}

// Calls copy(element, i) for the i-th of `rows`, in row-major order.
template <int kBytes, class Copy>
void walk_strided(const Segment& segment, Range rows, Copy copy) {
  const int last = segment.axes - 1;
  int64_t index[kMaxAxes], offset = 0, rest = rows.begin - segment.rows.begin;
  for (int axis = last; axis >= 0; --axis) {
    index[axis] = rest % segment.shape[axis];
    rest /= segment.shape[axis];
    offset += index[axis] * segment.strides[axis];
  }
  char* const data = static_cast<char*>(segment.data);
  const int64_t count = rows.end - rows.begin, stride = segment.strides[last];
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, segment.shape[last] - index[last]);
    for (int64_t i = 0; i < run; ++i) copy(data + (offset + i * stride) * kBytes, done + i);
    done += run;
    index[last] += run;
    offset += run * stride;
    for (int axis = last; axis > 0 && index[axis] == segment.shape[axis]; --axis) {
      offset += segment.strides[axis - 1] - index[axis] * segment.strides[axis];
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

enum class Direction { kGather, kScatter };

template <Direction kDirection>
void copy_bytes(char* tensor, char* packed, int64_t bytes) {
  if constexpr (kDirection == Direction::kGather) {
    std::memcpy(packed, tensor, bytes);
  } else {
    std::memcpy(tensor, packed, bytes);
  }
}

template <Direction kDirection, int kBytes>
void copy_strided(const Segment& segment, Range rows, char* packed) {
  walk_strided<kBytes>(segment, rows, [packed](char* element, int64_t i) {
    copy_bytes<kDirection>(element, packed + i * kBytes, kBytes);
  });
}

// Moves `rows` between the tensor and a stage that starts at the first of their tiles.
template <Direction kDirection>
void transfer(const Segment& segment, Range rows, void* stage) {
  const int64_t bytes = element_size(segment.dtype);
  char* packed = static_cast<char*>(stage) + rows.begin % kTile * bytes;
  if (segment.axes == 0) {
    char* start = static_cast<char*>(segment.data) + (rows.begin - segment.rows.begin) * bytes;
    copy_bytes<kDirection>(start, packed, (rows.end - rows.begin) * bytes);
  } else if (bytes == 2) {
    copy_strided<kDirection, 2>(segment, rows, packed);
  } else if (bytes == 4) {
    copy_strided<kDirection, 4>(segment, rows, packed);
  } else {
    copy_strided<kDirection, 8>(segment, rows, packed);
  }
}

int64_t padded_count(Range rows) { return round_up(rows.end, kTile) - round_down(rows.begin); }

// Fills whole tiles of `stage`: the tensor's values in `rows`, and zeros around them.
void gather(const Segment& segment, Range rows, void* stage) {
  const int64_t count = padded_count(rows);
  if (count != rows.end - rows.begin) std::memset(stage, 0, count * element_size(segment.dtype));
  transfer<Direction::kGather>(segment, rows, stage);
}

// The part of `rows` in whole tiles that needs no staging. Possibly empty.
Range direct_part(const Segment& segment, Range rows) {
  const Range whole = {round_up(rows.begin, kTile), round_down(rows.end)};
  return is_direct(segment) && whole.begin < whole.end ? whole : Range{rows.end, rows.end};
}

void back_project_staged(const Kernels& kernels, const Basis& basis, const float* step,
                         const Segment& segment, Range all_rows) {
  alignas(64) double values[kStage];
  alignas(64) float change[kStage];
  for (int64_t end = all_rows.end; end > all_rows.begin;) {
    const Range rows = {std::max(all_rows.begin, round_up(end, kTile) - kStage), end};
    const int64_t count = padded_count(rows), first = rows.begin / kTile;
    end = rows.begin;
    if (segment.dtype == Dtype::kFloat32) {
      gather(segment, rows, change);
      kernels.back_project(basis, first, count / kTile, step, change);
      transfer<Direction::kScatter>(segment, rows, change);
      continue;
    }
    const Segment residual = {segment.rows, segment.residual, Dtype::kFloat32, 0, {}, {}, {}, 0};
    if (segment.residual) {
      gather(residual, rows, change);
    } else {
      std::fill_n(change, count, 0.f);
    }
    kernels.back_project(basis, first, count / kTile, step, change);
    gather(segment, rows, values);
    kernels.add_rounded(segment.dtype, values, count, change);
    transfer<Direction::kScatter>(segment, rows, values);
    if (segment.residual) transfer<Direction::kScatter>(residual, rows, change);
  }
}

}  // namespace

int64_t element_size(Dtype dtype) {
  switch (dtype) {
    case Dtype::kInt8:
      return 1;
    case Dtype::kFloat32:
      return 4;
    case Dtype::kFloat64:
    case Dtype::kInt64:
      return 8;
    default:
      return 2;
  }
}

// The spare cache line keeps two threads' lanes from sharing one.
Projector::Projector(const Kernels& kernels, const Basis& basis)
    : kernels_(kernels),
      basis_(basis),
      lanes_(basis.rank * kernels.lanes + kMaxLanes),
      sums_(basis.rank) {}

void Projector::add(const Segment& segment, Range within) {
  const Range all_rows = intersect(segment.rows, within);
  const Range direct = direct_part(segment, all_rows);
  alignas(64) double values[kStage];
  alignas(64) float x[kStage];
  for (int64_t begin = all_rows.begin; begin < all_rows.end;) {
    if (begin == direct.begin) {
      add_tiles(begin / kTile, (direct.end - begin) / kTile, direct_address(segment, begin));
      begin = direct.end;
      continue;
    }
    const int64_t stop = begin < direct.begin ? direct.begin : all_rows.end;
    const Range rows = {begin, std::min(stop, round_down(begin) + kStage)};
    if (segment.dtype == Dtype::kFloat32) {
      gather(segment, rows, x);
    } else {
      gather(segment, rows, values);
      kernels_.widen(segment.dtype, values, padded_count(rows), x);
    }
    add_tiles(begin / kTile, padded_count(rows) / kTile, x);
    begin = rows.end;
  }
}

void Projector::add_tiles(int64_t first, int64_t count, const float* x) {
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, kTilesPerFold - tiles_in_lanes_);
    kernels_.project(basis_, first + done, run, x + done * kTile, lanes_.data());
    done += run;
    tiles_in_lanes_ += run;
    if (tiles_in_lanes_ == kTilesPerFold) fold_lanes();
  }
}

void Projector::fold_lanes() {
  const int64_t width = kernels_.lanes;
  for (int64_t k = 0; k < basis_.rank; ++k) {
    float sum = 0;
    for (int64_t lane = 0; lane < width; ++lane) sum += lanes_[k * width + lane];
    sums_[k] += sum;
  }
  std::fill(lanes_.begin(), lanes_.end(), 0.f);
  tiles_in_lanes_ = 0;
}

void Projector::drain(double* sums) {
  fold_lanes();
  for (int64_t k = 0; k < basis_.rank; ++k) sums[k] += basis_.unit * sums_[k];
  std::fill(sums_.begin(), sums_.end(), 0.0);
}

void back_project_segment(const Kernels& kernels, const Basis& basis, const float* step,
                          const Segment& segment, Range within) {
  const Range rows = intersect(segment.rows, within);
  if (rows.begin >= rows.end) return;
  const Range direct = direct_part(segment, rows);
  back_project_staged(kernels, basis, step, segment, {direct.end, rows.end});
  if (direct.begin < direct.end) {
    kernels.back_project(basis, direct.begin / kTile, (direct.end - direct.begin) / kTile, step,
                         direct_address(segment, direct.begin));
  }
  back_project_staged(kernels, basis, step, segment, {rows.begin, direct.begin});
}

}  // namespace subgd
