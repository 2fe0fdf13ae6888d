// A thread-safe map whose values live only as long as their users.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace jaxkern {

template <class Value>
class WeakCache {
 public:
  // The live value of `key`, or else the shared pointer that `make` returns.
  template <class Make>
  std::shared_ptr<Value> Get(const std::string& key, Make make) {
    std::lock_guard lock(mutex_);
    if (std::shared_ptr<Value> value = values_[key].lock()) return value;
    if (values_.size() > sweep_at_) {
      std::erase_if(values_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = std::max(sweep_at_, 2 * values_.size());
    }
    std::shared_ptr<Value> value = make();
    values_[key] = value;
    return value;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Value>> values_;
  size_t sweep_at_ = 64;
};

}  // namespace jaxkern
