// Alignment files to token ids. docs/data.md states the rules; the format is told from the content.
#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

#include "helpers.h"

namespace {

using Text = std::string_view;

// Each byte of a row becomes its token id, with kInsertion set if A3M would drop it, or one of the two codes.
constexpr uint8_t kInsertion = 0x20, kBlank = 0x40, kOther = 0x80;
constexpr auto kCodes = [] {
  std::array<uint8_t, 256> codes{};
  for (auto& code : codes) code = kOther;
  for (char upper = 'A'; upper <= 'Z'; ++upper) {
    codes[upper] = protein::id(upper);
    codes[upper - 'A' + 'a'] = protein::id(upper) | kInsertion;
  }
  codes['-'] = codes['_'] = codes['~'] = protein::kGap;
  codes['.'] = protein::kGap | kInsertion;
  codes[' '] = codes['\t'] = kBlank;
  return codes;
}();

// kCodes for a capital or '-', with no table, so that it vectorises.
constexpr auto plain_id = [](uint8_t c) -> uint8_t {
  const uint8_t letter = c - 'A' + protein::kFirstLetter - (c > 'J');
  return c == '-' ? uint8_t{protein::kGap} : c == 'J' ? uint8_t{protein::id('X')} : letter;
};

[[noreturn]] void refuse(int64_t line, const std::string& why) {
  throw std::invalid_argument("line " + std::to_string(line) + ": " + why);
}

bool is_blank(char c) { return c == ' ' || c == '\t'; }
bool starts_with(Text text, Text prefix) { return text.substr(0, prefix.size()) == prefix; }
bool is_annotation(Text name) { return starts_with(name, "ss_") || starts_with(name, "sa_"); }

Text trim(Text text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

struct Alignment {
  int64_t rows, columns;
  std::vector<uint8_t> tokens;
};

// The rows of one alignment, as pieces of the file, until its end shows how to read them.
class Rows {
 public:
  size_t size() const { return rows_.size(); }
  size_t open(int64_t line) {
    rows_.push_back({line});
    return rows_.size() - 1;
  }

  void extend(size_t index, Text letters, int64_t line) {
    Row& row = rows_[index];
    const bool stops = !letters.empty() && letters.back() == '*';
    if (stops) letters.remove_suffix(1);
    if (row.stopped && !letters.empty()) refuse(line, "the row goes on after a '*'. Remove it, or the row");
    row.stopped |= stops;
    // Most lines hold only capitals and '-'. This loop, which the compiler vectorises, tells them from the rest.
    uint8_t unusual = 0;
    for (const uint8_t c : letters) unusual |= (static_cast<uint8_t>(c - 'A') > 25) & (c != '-');
    pieces_.push_back({index, letters, !unusual});
    row.length += letters.size();
    for (const unsigned char c : unusual ? letters : Text()) {
      if (kCodes[c] == kOther)
        refuse(line, (c > ' ' && c < 127 ? "'" + std::string(1, c) + "'" : "the byte " + std::to_string(c)) +
                         " is neither a residue nor a gap. Remove it, or the row");
      row.length -= kCodes[c] == kBlank;
      row.insertions += (kCodes[c] & kInsertion) != 0;
    }
  }

  Alignment finish() const {
    const Row& query = rows_[0];
    const bool a3m = std::any_of(rows_.begin(), rows_.end(), [&](auto& row) { return row.length != query.length; });
    const auto width_of = [&](const Row& row) { return row.length - (a3m ? row.insertions : 0); };
    const int64_t width = width_of(query), depth = rows_.size();
    for (const Row& row : rows_)
      if (width_of(row) != width)
        refuse(row.line, "this row has " + std::to_string(width_of(row)) + " columns, but the first has " +
                             std::to_string(width) + ", so the rows are not aligned. Align them, or remove the row");

    std::vector<uint8_t> tokens(depth * width);
    std::vector<int64_t> filled(depth);
    const uint8_t dropped = a3m ? kInsertion | kBlank : kBlank;
    for (const auto& [row, letters, plain] : pieces_) {
      uint8_t* const begin = tokens.data() + row * width;
      uint8_t* out = begin + filled[row];
      if (plain) {
        out = std::transform(letters.begin(), letters.end(), out, plain_id);
      } else {
        for (const unsigned char c : letters)
          if (!(kCodes[c] & dropped)) *out++ = kCodes[c] & ~kInsertion;
      }
      filled[row] = out - begin;
    }

    std::vector<int64_t> kept;
    for (int64_t c = 0; c < width; ++c)
      if (tokens[c] != protein::kGap) kept.push_back(c);
    const int64_t columns = kept.size();
    if (columns == 0) refuse(query.line, "the first row, the query, has no residue. Put the query first");
    if (columns < width) {
      for (int64_t r = 0; r < depth; ++r)
        for (int64_t c = 0; c < columns; ++c) tokens[r * columns + c] = tokens[r * width + kept[c]];
      tokens.resize(depth * columns);
    }
    return {depth, columns, std::move(tokens)};
  }

 private:
  struct Row {
    int64_t line, length = 0, insertions = 0;
    bool stopped = false;
  };
  std::vector<Row> rows_;
  struct Piece {
    size_t row;
    Text letters;
    bool plain;
  };
  std::vector<Piece> pieces_;
};

// Takes an alignment's lines in order.
class Reader {
 public:
  void take(Text raw, int64_t line) {
    const Text text = trim(raw);
    if (text.empty()) return seen_in_block_.clear();
    if (text[0] == '#') {
      if (format_ == kUnknown && text.find("STOCKHOLM") != Text::npos) format_ = kStockholm;
      return;
    }
    if (format_ == kUnknown) {
      if (text[0] != '>' && (starts_with(text, "CLUSTAL") || text.find("sequence alignment") != Text::npos)) {
        format_ = kClustal;
        return;
      }
      format_ = text[0] == '>' ? kFasta : kBareRows;
    }
    if (format_ == kFasta) take_fasta(text, line);
    if (format_ == kStockholm || (format_ == kClustal && !is_blank(raw[0]))) take_named(text, line);
    if (format_ == kBareRows) {
      if (std::any_of(text.begin(), text.end(), is_blank))
        refuse(line, "this is no FASTA, A3M, Stockholm or Clustal line, and no bare row. Give an alignment file");
      rows_.extend(rows_.open(line), text, line);
    }
  }

  std::optional<Alignment> finish() const { return rows_.size() ? std::optional(rows_.finish()) : std::nullopt; }

 private:
  void take_fasta(Text text, int64_t line) {
    if (text[0] == '>') {
      in_annotation_ = is_annotation(text.substr(1));
      if (!in_annotation_) rows_.open(line);
    } else if (!in_annotation_) {
      rows_.extend(rows_.size() - 1, text, line);
    }
  }

  // "NAME LETTERS". A name's lines in later blocks continue its row; within one block, each line is a row.
  void take_named(Text text, int64_t line) {
    const size_t gap = text.find_first_of(" \t");
    if (gap == Text::npos) refuse(line, "a name and a row were expected here. Mend the line, or remove it");
    const Text name = text.substr(0, gap);
    Text letters = text.substr(gap);
    if (is_annotation(name)) return;
    if (format_ == kClustal) letters = letters.substr(0, letters.find_last_not_of("0123456789") + 1);
    std::vector<size_t>& namesakes = by_name_[name];
    const size_t nth = seen_in_block_[name]++;
    if (nth == namesakes.size()) namesakes.push_back(rows_.open(line));
    rows_.extend(namesakes[nth], trim(letters), line);
  }

  enum { kUnknown, kFasta, kStockholm, kClustal, kBareRows } format_ = kUnknown;
  bool in_annotation_ = false;
  Rows rows_;
  std::unordered_map<Text, std::vector<size_t>> by_name_;
  std::unordered_map<Text, size_t> seen_in_block_;
};

// One alignment's text, which starts at `line` of its file, as uint8 [rows, columns]; None if it has no row.
py::object parse_alignment(const py::bytes& data, int64_t line) {
  Text rest = data;
  std::optional<Alignment> result;
  {
    py::gil_scoped_release released;
    Reader reader;
    for (; !rest.empty(); ++line) {
      const size_t end = std::min(rest.find('\n'), rest.size());
      reader.take(rest.substr(0, end), line);
      rest.remove_prefix(std::min(end + 1, rest.size()));
    }
    result = reader.finish();
  }
  if (!result) return py::none();
  return to_array(std::move(result->tokens), {result->rows, result->columns});
}

// The rows to keep, in order. Identity is the share of a row's residues that a row kept before has too.
Array<int64_t> thin_rows(const Array<uint8_t>& rows, int64_t most, double min_coverage, double max_identity) {
  if (rows.ndim() != 2) throw std::invalid_argument("an alignment has rows and columns");
  const int64_t depth = rows.shape(0), width = rows.shape(1);
  const uint8_t* const first = rows.data();
  std::vector<int64_t> kept;
  {
    py::gil_scoped_release released;
    for (int64_t r = 0; r < depth && static_cast<int64_t>(kept.size()) < most; ++r) {
      const uint8_t* const row = first + r * width;
      const double residues = width - std::count(row, row + width, protein::kGap);
      const auto is_twin = [&](int64_t earlier) {
        const uint8_t* const other = first + earlier * width;
        int32_t same = 0;
        for (int64_t c = 0; c < width; ++c) same += (row[c] == other[c]) & (row[c] != protein::kGap);
        return same / residues > max_identity;
      };
      const bool covers = r == 0 || residues / width >= min_coverage;
      if (covers && (max_identity >= 1 || std::none_of(kept.begin(), kept.end(), is_twin))) kept.push_back(r);
    }
  }
  const py::ssize_t count = kept.size();
  return to_array(std::move(kept), {count});
}

}  // namespace

void bind_alignments(py::module_& module) {
  module.def("parse_alignment", &parse_alignment, py::arg("data"), py::arg("line"));
  module.def("thin_rows", &thin_rows, py::arg("rows"), py::arg("most"), py::arg("min_coverage"),
             py::arg("max_identity"));
}
