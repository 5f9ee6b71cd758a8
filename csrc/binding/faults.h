// Turns the faults that kernels report into errors: at once on the CPU, and later on a GPU.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "pcops/core.h"

namespace pcops {

// `word` and `row` are those of the call's slot.
[[noreturn]] void raise_fault(const char* op, uint32_t word, uint32_t row, const std::string& note);

// The faults of one GPU. Each call has its own slot in a ring of fault words, and a tag that names
// its operator and thread. A fault is raised once, oldest first, in the thread that made the call.
// If that thread has ended, or is one of autograd's, it is raised in whichever comes next.
class DeferredFaults {
 public:
  static DeferredFaults& of(int device);

  bool used() const { return calls_ > 0; }

  // Gives the next call its tag and slot.
  void enter(const char* op, pcops_fault_flag* flag);

  // Empties the slots into the queue, if `wait` could wait for the kernels that may write to them.
  void collect(uint32_t* words, const std::function<bool()>& wait);

  void raise_oldest(bool of_any_thread);

 private:
  struct Fault {
    uint32_t word, row;
  };

  std::atomic<uint64_t> calls_ = 0;
  std::atomic<bool> any_queued_ = false;
  std::deque<Fault> queue_;
  std::mutex mutex_;
};

}  // namespace pcops
