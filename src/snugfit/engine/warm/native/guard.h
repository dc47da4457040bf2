// Tells whether a tensor of the user's has changed since a kernel that may be replayed read it.
// capture/guards.py gives the reasons, and does the same for a recorded step.
#pragma once

#include <bit>
#include <cstring>

#include "trace.h"
#include "writes.h"

namespace snugfit {

inline uint64_t mixed(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9E3779B97F4A7C15, 29);
}

inline uint64_t hashed(const uint8_t* data, size_t nbytes) {
  constexpr size_t LANES = 8, WORD = sizeof(uint64_t);
  uint64_t lanes[LANES] = {}, word;
  size_t at = 0;
  for (; at + LANES * WORD <= nbytes; at += LANES * WORD)
    for (size_t lane = 0; lane < LANES; ++lane) {
      std::memcpy(&word, data + at + lane * WORD, WORD);
      lanes[lane] = mixed(lanes[lane], word);
    }
  uint64_t total = nbytes;
  for (; at + WORD <= nbytes; at += WORD) {
    std::memcpy(&word, data + at, WORD);
    total = mixed(total, word);
  }
  for (; at < nbytes; ++at) total = mixed(total, data[at]);
  for (uint64_t lane : lanes) total = mixed(total, lane);
  return total;
}

class Guard final : public WriteWatcher {
 public:
  Guard(Storage storage, Layout layout, int op, int operand)
      : storage(std::move(storage)),
        layout(std::move(layout)),
        op(op),
        operand(operand),
        is_scattered(this->layout.nbytes() <
                     std::min(this->layout.stop() - this->layout.start(), MOST_SCATTERED + 1)) {}
  Guard(const Guard&) = delete;
  ~Guard() { disarm(); }

  const Storage storage;
  const Layout layout;
  const int op, operand;  // its first reader
  const bool is_scattered;
  Watch watch = Watch::NOTHING;
  bool is_needed = false;   // by a replay that the plan has
  bool wants_copy = false;  // on an accelerator: one is made just before the first write
  Tensor copy;

  bool covers(const Layout& other) const {
    if (is_scattered) return other == layout;
    return other.start() == layout.start() && other.stop() == layout.stop() &&
           (other.nbytes() >= other.stop() - other.start() || other.nbytes() > MOST_SCATTERED);
  }

  int64_t copy_bytes() const { return is_scattered ? layout.nbytes() : layout.stop() - origin(); }

  void take_copy() {
    if (is_scattered)
      copy = layout.on(storage).clone();
    else
      copy = bytes_of(cloned(storage, origin(), layout.stop()));
  }

  Tensor in_copy(Layout view) const {
    if (is_scattered) return copy;
    view.offset -= origin() / view.dtype.itemsize();
    return view.on(copy.storage());
  }

  // From here on, `has_changed` sees changes. An accelerator does no work until one may come.
  void arm() {
    if (is_armed_) return;
    is_armed_ = true;
    if (storage.device().is_cpu())
      hash_ = hash();
    else
      start_watching(storage);
  }

  void disarm() {
    if (std::exchange(is_armed_, false) && !storage.device().is_cpu()) stop_watching(storage);
  }

  bool has_changed() const {
    if (!is_armed_) return false;
    if (int64_t(storage.nbytes()) < layout.stop()) return true;
    if (storage.device().is_cpu()) return hash() != hash_;
    if (!may_be_written()) return false;
    return sums_.empty() || !std::ranges::equal(sums(), sums_, &Tensor::equal);
  }

 private:
  static constexpr int64_t MOST_SCATTERED = 1 << 20;  // a larger view is copied with its gaps
  static constexpr int64_t ALIGNMENT = 64, WORD = 8, SMALL = 32 << 10;

  int64_t origin() const { return layout.start() - layout.start() % ALIGNMENT; }

  uint64_t hash() const {
    auto* first = static_cast<const uint8_t*>(storage.data()) + layout.start();
    return is_scattered ? hash_from(first, 0) : hashed(first, layout.stop() - layout.start());
  }

  // Goes row by row, since memory may be too full to gather the view.
  uint64_t hash_from(const uint8_t* first, size_t axis) const {
    size_t itemsize = layout.dtype.itemsize(), axes = layout.sizes.size();
    if (axis == axes) return hashed(first, itemsize);
    if (axis + 1 == axes && layout.strides[axis] == 1)
      return hashed(first, layout.sizes[axis] * itemsize);
    uint64_t total = 0;
    for (int64_t at = 0; at < (layout.strides[axis] ? layout.sizes[axis] : 1); ++at)
      total = mixed(total, hash_from(first + at * layout.strides[axis] * itemsize, axis + 1));
    return total;
  }

  // Sums along both axes of a matrix of words see moved values as well as changed ones.
  std::vector<Tensor> sums() const {
    if (is_scattered) return {bytes_of(layout.on(storage).clone().storage())};
    int64_t start = layout.start(), stop = layout.stop(), first = (start + WORD - 1) / WORD * WORD;
    if (stop - start <= SMALL) return {Layout(start, stop).on(storage).clone()};
    int64_t words = (stop - first) / WORD, width = int64_t(std::sqrt(words)) | 1;
    int64_t last = first + words / width * width * WORD;
    Tensor matrix = Layout(first, last).on(storage).view(at::kLong).view({-1, width});
    return {matrix.sum(0), matrix.sum(1), Layout(start, first).on(storage).clone(),
            Layout(last, stop).on(storage).clone()};
  }

  void before_write() override {
    try {
      if (wants_copy) take_copy();
      if (is_needed) sums_ = sums();
    } catch (const c10::OutOfMemoryError&) {  // it then counts as changed
    }
  }

  bool is_armed_ = false;
  uint64_t hash_ = 0;
  std::vector<Tensor> sums_;
};

}  // namespace snugfit
