// One training sample from one stored alignment: its crop, its rows and its masks.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "helpers.h"
#include "rows.h"

namespace {

constexpr char kAminoAcids[] = "ACDEFGHIKLMNPQRSTVWY";

// `item` is the query, one '|', then the other rows end to end. Returns the masked tokens and the labels (-1 where
// not scored), both [rows, columns] with [CLS] in column 0, and the column where the crop starts.
template <class T>
py::tuple build_msa_sample(const Array<T>& item, uint64_t key, int64_t max_length, int64_t max_rows,
                           int64_t max_tokens, int row_choice, double mask_prob) {
  if (max_length < 2 || max_rows < 1 || !(mask_prob >= 0 && mask_prob <= 1))
    throw std::invalid_argument("the limits leave no room for a sample");
  const T* stored = item.data();
  const int64_t size = item.size();
  std::vector<int64_t> tokens, labels;
  int64_t rows, columns, start;
  {
    py::gil_scoped_release released;
    const int64_t width = std::find(stored, stored + size, protein::kEndOfQuery) - stored;
    if (width == 0 || width == size || (size - 1) % width)
      throw std::invalid_argument("it is not a query, a '|' and rows of the query's length");
    const int64_t depth = (size - 1) / width;

    Random random(key);
    const int64_t kept = std::min(width, max_length - 1);
    columns = kept + 1;
    rows = std::max<int64_t>(1, std::min({depth, max_rows, max_tokens / columns}));
    start = random.below(width - kept + 1);
    const rows::Crop<T> crop{stored, width, start, kept};
    const std::vector<int64_t> others = rows::choose(crop, depth, rows - 1, row_choice, random);

    tokens.assign(rows * columns, protein::kCls);
    for (int64_t r = 0; r < rows; ++r) {
      const T* row = crop.row(r == 0 ? 0 : others[r - 1]);
      for (int64_t c = 0; c < kept; ++c) {
        const int64_t token = row[c];
        if (token < 0 || token > protein::kEndOfQuery)
          throw std::invalid_argument("it holds the id " + std::to_string(token) + ", outside the MSA vocabulary");
        tokens[r * columns + 1 + c] = token;
      }
    }

    // At least one position is scored, so that a script which divides by their number gets no NaN.
    const int64_t scored = mask_prob > 0 ? std::max<int64_t>(1, std::llround(mask_prob * (rows * kept))) : 0;
    std::vector<int64_t> cells(rows * kept);
    std::iota(cells.begin(), cells.end(), 0);
    random.choose(cells, scored);
    labels.assign(rows * columns, -1);
    for (int64_t i = 0; i < scored; ++i) {
      const int64_t at = cells[i] / kept * columns + 1 + cells[i] % kept;
      labels[at] = tokens[at];
      const int64_t tenth = random.below(10);
      if (tenth < 8) tokens[at] = protein::kMask;
      if (tenth == 8) tokens[at] = protein::id(kAminoAcids[random.below(20)]);
    }
  }
  return py::make_tuple(to_array(std::move(tokens), {rows, columns}), to_array(std::move(labels), {rows, columns}),
                        start);
}

template <class... T>
void bind_for(py::module_& module) {
  (module.def("build_msa_sample", &build_msa_sample<T>, py::arg("item"), py::arg("key"), py::arg("max_length"),
              py::arg("max_rows"), py::arg("max_tokens"), py::arg("row_choice"), py::arg("mask_prob")),
   ...);
}

}  // namespace

void bind_msa_samples(py::module_& module) { bind_for<uint8_t, uint16_t, int32_t, int64_t>(module); }
