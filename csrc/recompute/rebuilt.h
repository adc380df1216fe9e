// A recipe in use, with what it reads. It is rebuilt for the first of its consumers, and dropped after the last.
#pragma once

#include <mutex>

#include "../saved/watch.h"
#include "tag.h"

namespace safe_ops::recompute {

class Rebuilt {
 public:
  // One of the two, for each ingredient.
  struct Input {
    std::shared_ptr<Value> kept;
    std::shared_ptr<Rebuilt> part;
  };

  Rebuilt(const Tag& tag, std::vector<Input> inputs);

  // What a node keeps in place of `view`, which is a view of the tagged tensor.
  static std::shared_ptr<Value> add_consumer(std::shared_ptr<Rebuilt> rebuilt, const Tensor& view);

  // Of a rebuild that finds nothing cached.
  const Work& work() const { return work_; }

  // The parameter that this is a cast of, if it is one.
  const std::shared_ptr<saved::Watch>& parameter() const { return parameter_; }

 private:
  class Consumer;
  class Pass;

  std::shared_ptr<saved::Watch> cached();
  void set_cache(const Tensor& values);  // undefined to drop it
  Tensor compute(std::vector<Tensor>& inputs);

  const std::shared_ptr<const Tag> tag_;
  const std::vector<Input> inputs_;
  Work work_;
  std::shared_ptr<saved::Watch> parameter_;

  std::mutex mutex_;  // for the rest
  int64_t consumers_ = 0, served_ = 0;
  std::shared_ptr<saved::Watch> cache_;  // watched, because a consumer may write to what it is given
  std::optional<c10::Stream> cached_on_;
  Tensor original_;  // while verifying
};

}  // namespace safe_ops::recompute
