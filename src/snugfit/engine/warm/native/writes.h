// Notices, with no work on an accelerator, that something asks for a storage's address to write.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <mutex>

#include "tensors.h"

namespace snugfit {

template <class Object>
void delete_in_python(Object* held) {
  if (!Py_IsInitialized()) return;
  py::gil_scoped_acquire python;
  delete held;
}

#if SNUGFIT_HAS_MATERIALIZERS

class WriteWatcher {
 public:
  // Within this, the thread runs a replay, which may ask for an address as if to write.
  struct Reading {
    Reading() { looked_at = &storages; }
    ~Reading() {
      looked_at = nullptr;
      std::lock_guard hold(lock());
      for (StorageImpl* storage : storages)
        if (watchers().count(storage) && !storage->has_materializer())
          storage->set_materializer(on_write);
    }
    std::vector<StorageImpl*> storages;
  };

  void after_reading(const Storage&) {}

 protected:
  virtual void before_write() = 0;  // is called no later than just before the first write

  bool may_be_written() const { return may_be_written_; }

  void start_watching(const Storage& storage) {
    std::lock_guard hold(lock());
    StorageImpl* own = storage.unsafeGetStorageImpl();
    if (!watchers().count(own)) {
      if (own->has_materializer() || !own->resizable()) return notify();
      own->set_materializer(on_write);
    }
    watchers()[own].push_back(this);
  }

  void stop_watching(const Storage& storage) {
    std::lock_guard hold(lock());
    auto found = watchers().find(storage.unsafeGetStorageImpl());
    if (found == watchers().end() || !std::erase(found->second, this) || found->second.size())
      return;
    found->first->clear_materializer();
    watchers().erase(found);
  }

 private:
  using Watchers = std::unordered_map<StorageImpl*, std::vector<WriteWatcher*>>;

  void notify() { may_be_written_ = true, before_write(); }

  // torch calls a storage's materializer once, before it next gives out the address for writing.
  static void on_write(StorageImpl* storage) {
    storage->clear_materializer();
    if (looked_at) return looked_at->push_back(storage);
    Bare bare;
    std::lock_guard hold(lock());
    if (auto found = watchers().extract(storage))
      for (WriteWatcher* watcher : found.mapped()) watcher->notify();
  }

  static std::recursive_mutex& lock() { return *mutex_; }
  static Watchers& watchers() { return *watchers_; }

  // Never destroyed, since a step may outlive the interpreter's cleanup.
  static inline auto* mutex_ = new std::recursive_mutex;
  static inline auto* watchers_ = new Watchers;
  static inline thread_local std::vector<StorageImpl*>* looked_at = nullptr;

  bool may_be_written_ = false;
};

#else

// Nothing is called before a write here, so that work is done at once. The flags are Python's, since
// a storage has only one mark for all who watch it.
class WriteWatcher {
 public:
  struct Reading {};

  void after_reading(const Storage& storage) {
    if (flag_ && may_be_written()) lower_flag(storage);
  }

 protected:
  virtual void before_write() = 0;

  bool may_be_written() const {
    py::gil_scoped_acquire python;
    return flag_->is_none() || flag_->attr("is_raised").cast<bool>();
  }

  void start_watching(const Storage& storage) { before_write(), lower_flag(storage); }
  void stop_watching(const Storage&) { flag_.reset(); }

 private:
  void lower_flag(const Storage& storage) {
    py::gil_scoped_acquire python;
    static py::handle flag_of =
        py::object(py::module_::import("snugfit.capture.regions").attr("flag_of")).release();
    flag_.reset(new py::object(flag_of(bytes_of(storage))), delete_in_python<py::object>);
  }

  std::shared_ptr<py::object> flag_;
};

#endif

}  // namespace snugfit
