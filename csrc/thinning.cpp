// Thinning an alignment by coverage and identity.
//
// A row's identity with another is the share of its residues that the other has too. If a row may differ from a twin
// in at most m residues, then any m + 1 of its blocks of columns include one that the twin has unchanged. So the kept
// rows are indexed by their blocks, and a new row is compared only with those that share one of its rarest.

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "helpers.h"

namespace {

constexpr int64_t kNone = -1;
constexpr int64_t kMostBuckets = 1 << 23;
constexpr int64_t kLongestBlock = 16;
constexpr double kBlocksNeeded = 0.7;  // as a share of a row's blocks; the commonest are passed over

class KeptRows {
 public:
  KeptRows(int64_t depth, int64_t width, double max_identity)
      : width_(width),
        max_identity_(max_identity),
        block_(std::clamp<int64_t>(kBlocksNeeded / (1 - max_identity), 1, kLongestBlock)),
        buckets_(std::min(kMostBuckets, 2 * depth * (width / block_) + 1)) {}

  // Keep the row, unless it has a twin among those kept.
  bool add(const uint8_t* row, int64_t residues) {
    std::vector<Bucket*> blocks = find_buckets(row);
    if (residues > 0 && has_twin(row, residues, blocks)) return false;
    for (Bucket* bucket : blocks) {
      entries_.push_back({static_cast<int64_t>(rows_.size()), bucket->newest});
      *bucket = {static_cast<int64_t>(entries_.size()) - 1, bucket->size + 1};
    }
    rows_.push_back(row);
    return true;
  }

 private:
  struct Bucket {
    int64_t newest = kNone;  // of its entries
    int64_t size = 0;
  };
  struct Entry {
    int64_t row;
    int64_t older;
  };

  // Those of the row's blocks that have no gap. Blocks that share a bucket by chance only cost a comparison.
  std::vector<Bucket*> find_buckets(const uint8_t* row) {
    std::vector<Bucket*> found;
    for (int64_t start = 0; start + block_ <= width_; start += block_) {
      const uint8_t* const end = row + start + block_;
      if (std::find(row + start, end, protein::kGap) != end) continue;
      uint64_t hash = start + 1;
      for (const uint8_t* at = row + start; at < end; ++at) hash = (hash * 64 + *at) * 0x9E3779B97F4A7C15ull;
      found.push_back(&buckets_[(hash >> 20) % buckets_.size()]);
    }
    return found;
  }

  bool has_twin(const uint8_t* row, int64_t residues, std::vector<Bucket*>& blocks) const {
    const auto is_twin = [&](const uint8_t* other) {
      int32_t same = 0;
      for (int64_t c = 0; c < width_; ++c) same += (row[c] == other[c]) & (row[c] != protein::kGap);
      return same / static_cast<double>(residues) > max_identity_;
    };
    const size_t needed = std::floor(residues * (1 - max_identity_) + 1e-6) + 1;
    size_t candidates = rows_.size();
    if (needed <= blocks.size()) {
      std::sort(blocks.begin(), blocks.end(), [](const Bucket* a, const Bucket* b) { return a->size < b->size; });
      candidates = 0;
      for (size_t i = 0; i < needed; ++i) candidates += blocks[i]->size;
    }
    // A scan reads memory in order, and so is quicker unless the index spares most of it.
    if (2 * candidates >= rows_.size()) return std::any_of(rows_.begin(), rows_.end(), is_twin);
    for (size_t i = 0; i < needed; ++i) {
      for (int64_t at = blocks[i]->newest; at != kNone; at = entries_[at].older) {
        if (is_twin(rows_[entries_[at].row])) return true;
      }
    }
    return false;
  }

  const int64_t width_;
  const double max_identity_;
  const int64_t block_;  // columns
  std::vector<Bucket> buckets_;
  std::vector<Entry> entries_;
  std::vector<const uint8_t*> rows_;
};

// The rows to keep, in order.
Array<int64_t> thin_rows(const Array<uint8_t>& rows, int64_t most, double min_coverage, double max_identity) {
  if (rows.ndim() != 2) throw std::invalid_argument("an alignment has rows and columns");
  const int64_t depth = rows.shape(0);
  const int64_t width = rows.shape(1);
  const uint8_t* const first = rows.data();
  const bool keeps_twins = max_identity >= 1;
  std::vector<int64_t> kept;
  {
    py::gil_scoped_release released;
    KeptRows index(keeps_twins ? 0 : std::min(depth, most), width, keeps_twins ? 0 : max_identity);
    for (int64_t r = 0; r < depth && static_cast<int64_t>(kept.size()) < most; ++r) {
      const uint8_t* const row = first + r * width;
      const int64_t residues = width - std::count(row, row + width, protein::kGap);
      const bool covers = r == 0 || static_cast<double>(residues) / width >= min_coverage;
      if (covers && (keeps_twins || index.add(row, residues))) kept.push_back(r);
    }
  }
  const py::ssize_t count = kept.size();
  return to_array(std::move(kept), {count});
}

}  // namespace

void bind_thinning(py::module_& module) {
  module.def("thin_rows", &thin_rows, py::arg("rows"), py::arg("most"), py::arg("min_coverage"),
             py::arg("max_identity"));
}
