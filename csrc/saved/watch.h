// Watched tensors: kept by reference, and copied just before their storage is first written.
#pragma once

#include <c10/core/Event.h>

#include <memory>
#include <optional>
#include <string>

#include "value.h"

namespace safe_ops::saved {

struct Cell;

class Watch final : public Value, public std::enable_shared_from_this<Watch> {
 public:
  // A tensor whose storage cannot be watched is copied now. One with no ordinary storage gets a version check.
  // For a `parameter`, the place of the write is noted too.
  static std::shared_ptr<Watch> make(const Tensor& tensor, bool parameter = false);

  // The same, for a holder that will call get() alone, and so need not keep both the tensor and an early copy.
  static std::shared_ptr<Watch> make_exact(const Tensor& tensor);

  // A watch that already guards this very view at its present values, or null.
  static std::shared_ptr<Watch> find(const Tensor& tensor);

  explicit Watch(const Tensor& tensor);
  ~Watch() override;

  Tensor get() override { return resolve(true); }

  // As get(), but a write that bumps no version (.data, numpy) shows through, as it does in stock PyTorch.
  Tensor follow() { return resolve(false); }

  // Memory that NumPy or another process can reach may change unseen, so no recipe is to be built on it.
  int cost() const override;

  // Stops guarding against writes, once the only reader has had the values. Some backward kernels take a
  // mutable pointer to what they were given.
  void retire();

  bool overwritten() const;
  uint32_t version() const { return version_; }
  const Tensor& live() const { return live_; }
  std::string place_of_write() const;

 private:
  friend struct Cell;
  bool arm();
  bool enlist();
  void drop_needless_copy();
  void copy_now();
  void copy_elements();
  void adopt(const Tensor& memory, c10::IntArrayRef strides, int64_t first_byte);
  void unlist();
  Tensor resolve(bool prefer_copy);

  Tensor live_;  // shares the saved tensor's storage and version counter, but not its history
  uint32_t version_;
  int64_t begin_ = 0, end_ = 0;  // the bytes of the storage that it spans
  bool parameter_ = false;
  bool exact_ = false;  // something calls get()
  Cell* cell_ = nullptr;
  int64_t slot_ = -1;            // in the cell's list, while armed
  std::shared_ptr<Watch> copy_;  // watched in turn, because backward may hand it to code that writes
  std::string place_;
  std::shared_ptr<c10::Event> copied_;
};

// Ties a note to a storage until anything takes a mutable pointer to it.
class Seal {
 public:
  Seal(const Tensor& tensor, std::weak_ptr<void> note);
  Seal(const Seal&) = delete;
  Seal& operator=(const Seal&) = delete;
  ~Seal();

  static std::shared_ptr<void> note_on(const Tensor& tensor);

 private:
  Cell* cell_;
};

// A tensor with the same storage, geometry and version counter, and no history.
Tensor alias_of(const Tensor& tensor);

// How many of the references to a tensor's storage belong to watches.
int64_t watches_on(const Tensor& tensor);

// How many bytes watches have copied in this process.
int64_t bytes_copied();

// Tells a storage's watches that the step from version `before` to `after` wrote no data.
void excuse(c10::StorageImpl* storage, uint32_t before, uint32_t after);

// Makes a storage's watches copy now, and frees its callback for another use.
void release_callback(const Tensor& tensor);

// Called with no lock held before a watched parameter is overwritten. It gives the place of the write, or
// nothing if the writer manages that memory itself and must not be made to keep a copy.
extern std::optional<std::string> (*locate_write)();

}  // namespace safe_ops::saved
