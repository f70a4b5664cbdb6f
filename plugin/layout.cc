#include "layout.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "staging.h"

namespace jax_npu {
namespace {

constexpr size_t kTile = 16;  // A transpose moves squares of this side, whose lines stay in the processor's cache.

using Axes = std::vector<Layout::Axis>::const_iterator;

// The offset of each element that these axes span, in row-major order.
std::vector<size_t> OffsetsAlong(Axes first, Axes last) {
  std::vector<size_t> offsets{0};
  for (; first != last; ++first) {
    std::vector<size_t> finer;
    for (const size_t offset : offsets) {
      for (size_t i = 0; i < first->length; ++i) finer.push_back(offset + i * first->stride);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

// to[r][c] = from[rows[r] + columns[c]] for `count` rows, in elements of this many bytes.
template <size_t kBytes>
void Gather(const std::byte* from, const size_t* rows, size_t count, const std::vector<size_t>& columns,
            std::byte* to) {
  const size_t width = columns.size(), *offsets = columns.data();
  for (size_t start = 0; start < width; start += kTile) {
    const size_t stop = std::min(start + kTile, width);
    for (size_t r = 0; r < count; ++r) {
      const std::byte* row = from + rows[r] * kBytes;
      for (size_t c = start; c < stop; ++c)
        std::memcpy(to + (r * width + c) * kBytes, row + offsets[c] * kBytes, kBytes);
    }
  }
}

}  // namespace

std::optional<Layout> Layout::Named(const std::string& name) {
  std::istringstream words(name);
  words.imbue(std::locale::classic());
  std::string kind;
  double scale = 1;
  size_t offset = 0;
  if (!(words >> kind >> scale >> offset) || kind != "view") return std::nullopt;
  Layout layout{static_cast<float>(scale), offset, {}};
  for (Axis axis{}; words >> axis.length >> axis.stride;) layout.axes.push_back(axis);
  if (layout.axes.empty()) layout.axes.push_back({1, 1});
  return layout;
}

float Layout::Write(PJRT_Buffer_Type from_type, const std::byte* from, PJRT_Buffer_Type to_type, std::byte* to) const {
  const size_t from_bytes = Shape{from_type, {}}.ElementBytes(), to_bytes = Shape{to_type, {}}.ElementBytes();
  from += offset * from_bytes;
  float largest = 0;
  const auto append = [&](const std::byte* values, size_t count) {
    largest = LargerOf(largest, Stage(count, from_type, values, to_type, to, scale));
    to += count * to_bytes;
  };

  // The last axes are one run if they are dense in the array too.
  Axes split = axes.end();
  size_t run = 1;
  while (split != axes.begin() && split[-1].stride == run) run *= (--split)->length;
  if (split != axes.end()) {
    for (const size_t row : OffsetsAlong(axes.begin(), split)) append(from + row * from_bytes, run);
    return largest * std::abs(scale);
  }

  // Rows end at the axis of the shortest stride, so that a tile's rows read the same lines of the array.
  const auto is_closer = [](const Axis& a, const Axis& b) { return a.stride < b.stride; };
  split = std::min(std::min_element(axes.begin(), axes.end(), is_closer) + 1, axes.end() - 1);
  const std::vector<size_t> rows = OffsetsAlong(axes.begin(), split), columns = OffsetsAlong(split, axes.end());
  std::vector<std::byte> band(std::min(kTile, rows.size()) * columns.size() * from_bytes);
  const auto gather = from_bytes == 4 ? Gather<4> : from_bytes == 2 ? Gather<2> : Gather<1>;
  for (size_t first = 0; first < rows.size(); first += kTile) {
    const size_t count = std::min(kTile, rows.size() - first);
    gather(from, &rows[first], count, columns, band.data());
    append(band.data(), count * columns.size());
  }
  return largest * std::abs(scale);
}

}  // namespace jax_npu
