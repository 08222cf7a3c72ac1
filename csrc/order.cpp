// Which item a sample comes from.
#include <stdexcept>

#include "helpers.h"

namespace {

// Element `index` of the permutation of [0, size) that `key` selects. It needs no table, so an epoch over a billion
// items starts at once: a Feistel network permutes the next power of four, and is applied again until the result fits.
uint64_t permute(uint64_t index, uint64_t size, uint64_t key) {
  if (index >= size || size > (1ull << 62)) throw std::out_of_range("the index is outside the permutation");
  int half = 2;
  while ((1ull << (2 * half)) < size) ++half;
  const uint64_t low = (1ull << half) - 1;
  do {
    Random rounds(key);
    uint64_t left = index >> half, right = index & low;
    for (int round = 0; round < 8; ++round) {
      left ^= Random(rounds.next() + right).next() & low;
      std::swap(left, right);
    }
    index = left << half | right;
  } while (index >= size);
  return index;
}

// For each of `size` samples, its dataset and its index there. Each goes to the dataset that is furthest behind its
// share, so every prefix of the run follows the weights, which sum to 1.
py::tuple build_blending_indices(const std::vector<double>& weights, int64_t size) {
  if (weights.empty() || size < 0) throw std::invalid_argument("a blend needs a dataset and a size");
  std::vector<int64_t> dataset(size), index(size), taken(weights.size());
  {
    py::gil_scoped_release released;
    for (int64_t i = 0; i < size; ++i) {
      size_t best = 0;
      for (size_t d = 1; d < weights.size(); ++d)
        if (weights[d] * (i + 1) - taken[d] > weights[best] * (i + 1) - taken[best]) best = d;
      dataset[i] = best;
      index[i] = taken[best]++;
    }
  }
  return py::make_tuple(to_array(std::move(dataset), {size}), to_array(std::move(index), {size}));
}

}  // namespace

void bind_order(py::module_& module) {
  module.def("permute", &permute, py::arg("index"), py::arg("size"), py::arg("key"));
  module.def("build_blending_indices", &build_blending_indices, py::arg("weights"), py::arg("size"));
}
