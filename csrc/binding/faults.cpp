// The messages of faults, and the queue of those that a GPU has met.
#include "binding/faults.h"

#include <pthread.h>

#include <algorithm>
#include <bitset>
#include <string_view>

#include "binding/call.h"

namespace pcops {
namespace {

constexpr int kMaxDevices = 64;
constexpr uint32_t kSlots = PCOPS_FAULT_WORDS / 2 - 1;  // of two words each, after the first two

// A tag is a thread's number above an operator's place in `tagged_ops`.
constexpr uint32_t kOpBits = 10, kThreads = 1 << (24 - kOpBits);

std::mutex tag_mutex;
std::vector<const char*> tagged_ops;
std::bitset<kThreads> claimed;  // the numbers of the living threads that raise their own faults
uint32_t last_claimed = 0;

bool runs_backward_passes() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return std::string_view(name.data()).starts_with("pt_autograd");
}

// Numbers go round, so that an ended thread's is not soon another's. Number 0 is never claimed.
struct ThreadNumber {
  uint32_t value = 0;

  ThreadNumber() {
    if (runs_backward_passes()) return;
    const std::scoped_lock lock(tag_mutex);
    for (uint32_t tried = 1; tried < kThreads && value == 0; tried++) {
      last_claimed = last_claimed % (kThreads - 1) + 1;
      if (!claimed[last_claimed]) claimed[value = last_claimed] = true;
    }
  }
  ~ThreadNumber() {
    const std::scoped_lock lock(tag_mutex);
    claimed[value] = false;
  }
};

uint32_t thread_number() {
  thread_local const ThreadNumber number;
  return number.value;
}

}  // namespace

void raise_fault(const char* op, uint32_t word, uint32_t row, const std::string& note) {
  const std::string where = (row == 0 ? "" : ", as in row " + std::to_string(row - 1)) + note;
  switch (static_cast<pcops_fault>(word & 0xffU)) {
    case PCOPS_FAULT_LENGTH:
      raise(Error::kIndex, op, "lengths must be from 0 to the padded number of points" + where);
    case PCOPS_FAULT_START:
      raise(Error::kIndex, op, "start holds an index outside its cloud, or one twice" + where);
    case PCOPS_FAULT_PAIR:
      raise(Error::kIndex, op, "the map holds a pair with a row out of range" + where);
    case PCOPS_FAULT_REPEATED_PAIR:
      raise(Error::kValue, op, "the map holds a row twice within one kernel offset" + where);
    case PCOPS_FAULT_DUPLICATE_VOXEL:
      raise(Error::kValue, op, "coords holds duplicate voxels" + where);
    case PCOPS_FAULT_COORDINATE:
      raise(Error::kValue, op,
            "a coordinate or batch index is outside the supported range" + where);
    case PCOPS_FAULT_PTR:
      raise(Error::kValue, op,
            "a ptr must start at 0, never fall, and end at the number of rows" + where);
    case PCOPS_FAULT_MAX_POINTS:
      raise(Error::kValue, op, "a cloud has more points than max_points" + where);
    default:
      raise(Error::kIndex, op, "an index is out of range: each must be -1 or a position" + where);
  }
}

DeferredFaults& DeferredFaults::of(int device) {
  static std::array<DeferredFaults, kMaxDevices> devices;
  return devices.at(device);
}

void DeferredFaults::enter(const char* op, pcops_fault_flag* flag) {
  const uint32_t thread = thread_number();
  flag->slot = 2 + 2 * static_cast<uint32_t>(calls_++ % kSlots);
  const std::scoped_lock lock(tag_mutex);
  const auto place = std::ranges::find(tagged_ops, op) - tagged_ops.begin();
  if (place == std::ssize(tagged_ops)) tagged_ops.push_back(op);
  flag->tag = thread << kOpBits | static_cast<uint32_t>(place);
}

void DeferredFaults::collect(uint32_t* words, const std::function<bool()>& wait) {
  const std::scoped_lock lock(mutex_);
  if (__atomic_load_n(words, __ATOMIC_RELAXED) == 0 || !wait()) return;
  __atomic_store_n(words, 0, __ATOMIC_SEQ_CST);
  const uint64_t next = calls_;
  for (uint64_t call = next; call < next + kSlots; call++) {
    uint32_t* slot = words + 2 + 2 * (call % kSlots);
    if (const uint32_t word = __atomic_exchange_n(slot, 0, __ATOMIC_RELAXED)) {
      queue_.push_back({word, __atomic_exchange_n(slot + 1, 0, __ATOMIC_RELAXED)});
    }
  }
  any_queued_ = !queue_.empty();
}

void DeferredFaults::raise_oldest(bool of_any_thread) {
  if (!any_queued_) return;
  const uint32_t own = thread_number();
  const std::scoped_lock lock(mutex_, tag_mutex);
  const auto oldest = std::ranges::find_if(queue_, [&](const Fault& fault) {
    const uint32_t thread = fault.word >> (8 + kOpBits);
    return of_any_thread || thread == own || !claimed[thread];
  });
  if (oldest == queue_.end()) return;
  const Fault fault = *oldest;
  queue_.erase(oldest);
  any_queued_ = !queue_.empty();
  raise_fault(tagged_ops.at((fault.word >> 8) % (1U << kOpBits)), fault.word, fault.row,
              " (found on the GPU, and reported after that call)");
}

}  // namespace pcops
