// A best-fit allocator for torch's CPU tensors, over one mapping of huge pages.
//
// Freed pages stay mapped, because faulting them in again is a large part of a plain step. They
// are moved to where the next block needs them, so holes between blocks cost no memory.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../free_list.h"

namespace {

using snugfit::FreeList;

constexpr size_t PAGE = 2 << 20;
constexpr size_t DISK_BLOCK = 4096;  // direct I/O wants this alignment
constexpr size_t TINY = 64 << 10;
constexpr size_t SPARE_PAGES = 8;  // left where they are, so that small blocks do not trade pages
constexpr size_t LEAST_EXCESS = 4 * PAGE;
// Each move can split the mapping, and a process may have only 65,530 mappings.
constexpr size_t MOST_MOVABLE_PAGES = 16384;

// Which pages are in use, and which are idle: still in memory, with no block on them.
class Pages {
 public:
  Pages(char* base, size_t size) : base_(base), users_(size / PAGE) {}

  void use(size_t start, size_t size) {
    std::vector<size_t> absent;
    for (size_t page = start / PAGE; page <= (start + size - 1) / PAGE; ++page) {
      if (users_[page] == UNTOUCHED) ++touched_, users_[page] = NONE;
      if (users_[page]++ == NONE && !idle_.erase(page)) absent.push_back(page);
    }
    for (size_t page : absent) {
      bool crowded = idle_.size() > spare() || (!idle_.empty() && resident() >= ceiling_);
      if (!crowded || !move_idle_page_to(page)) ++resident_;
    }
    if (!absent.empty()) trim(ceiling_);
  }

  void leave(size_t start, size_t size) {
    for (size_t page = start / PAGE; page <= (start + size - 1) / PAGE; ++page) {
      if (--users_[page] == NONE) idle_.insert(page);
    }
    if (idle_.size() > SPARE_PAGES || !ceiling_) trim(ceiling_);
  }

  void trim(size_t limit) {
    while (!idle_.empty() && resident() > limit) {
      madvise(address(take_idle_page()), PAGE, MADV_DONTNEED);
      --resident_;
    }
  }

  // Blocks that come and go leave many pages partly used. Their free ends are given
  // back as a last resort, since that breaks a huge page up.
  void shave(const FreeList& pool) {
    size_t tolerated = std::min(LEAST_EXCESS, ceiling_ / 32);
    size_t excess = resident() > ceiling_ + tolerated ? resident() - ceiling_ : 0;
    auto give_back = [&](size_t from, size_t to) {
      if (from < to && excess && users_[from / PAGE] > NONE) {
        madvise(base_ + from, to - from, MADV_DONTNEED);
        excess -= std::min(excess, to - from);
      }
    };
    for (auto range = pool.ranges().begin(); excess && range != pool.ranges().end(); ++range) {
      size_t start = range->first, end = start + range->second;
      size_t first_end = std::min(end, (start / PAGE + 1) * PAGE);
      give_back(start, first_end);
      give_back(std::max(first_end, end / PAGE * PAGE), end);
    }
  }

  void set_ceiling(size_t bytes) { trim(ceiling_ = bytes); }
  size_t resident() const { return resident_ * PAGE; }

 private:
  static constexpr unsigned UNTOUCHED = 0, NONE = 1;  // a page's count of users starts at one

  char* address(size_t page) const { return base_ + page * PAGE; }
  // A small budget has no room for them, beside the code that kernels generate for each shape.
  size_t spare() const { return std::min(SPARE_PAGES, ceiling_ / PAGE / 32); }
  size_t take_idle_page() { return idle_.extract(std::prev(idle_.end())).value(); }

  bool move_idle_page_to(size_t page) {
    char* from = address(take_idle_page());
    constexpr int DONT_UNMAP = 4;  // Linux 5.7; older headers lack the name
    int flags = MREMAP_MAYMOVE | MREMAP_FIXED | DONT_UNMAP;
    bool movable = touched_ < MOST_MOVABLE_PAGES;
    if (movable && mremap(from, PAGE, PAGE, flags, address(page)) != MAP_FAILED) return true;
    madvise(from, PAGE, MADV_DONTNEED);
    --resident_;
    return false;
  }

  char* base_;
  std::vector<unsigned> users_;
  std::set<size_t> idle_;
  size_t resident_ = 0, touched_ = 0, ceiling_ = 0;
};

void release(void* pointer);

// It is never uninstalled or destroyed, since tensors may outlive any owner.
struct Arena final : c10::Allocator {
  Arena(char* base, size_t ram) : base(base), ram(ram), pages(base, span(ram)) {
    // Long-lived small blocks would pin the pages of large ones, so sizes are kept apart.
    for (size_t pool = 0; pool < 3; ++pool) pools[pool].give(pool * ram, pool < 2 ? ram : 2 * ram);
  }

  static size_t span(size_t ram) { return 4 * ram; }
  FreeList& pool_for(size_t size) { return pools[(size >= TINY) + (size >= PAGE)]; }

  c10::DataPtr allocate(size_t size) override {
    void* pointer = enabled && size && size <= ram ? take(size) : nullptr;
    if (!pointer) return previous->allocate(size);
    c10::profiledCPUMemoryReporter().New(pointer, size);
    return {pointer, pointer, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  void* take(size_t size) {
    size_t unit = size < TINY ? 64 : DISK_BLOCK;
    size = (size + unit - 1) / unit * unit;
    std::lock_guard hold(lock);
    size_t start = pool_for(size).take(size);
    if (start == FreeList::FULL) return nullptr;
    sizes.emplace(start, size);
    pages.use(start, size);
    if (size >= TINY && can_shave) pages.shave(pools[2]), pages.shave(pools[1]);
    peak = std::max(peak, live += size);
    return base + start;
  }

  void give(void* pointer) {
    size_t start = static_cast<char*>(pointer) - base;
    if (start >= span(ram)) return previous->raw_deleter()(pointer);
    c10::profiledCPUMemoryReporter().Delete(pointer);
    std::lock_guard hold(lock);
    size_t size = sizes.extract(start).mapped();
    pool_for(size).give(start, size);
    pages.leave(start, size);
    live -= size;
  }

  char* const base;
  const size_t ram;
  c10::Allocator* const previous = c10::GetCPUAllocator();
  std::atomic<bool> enabled{false};
  const bool can_shave = sysconf(_SC_PAGESIZE) == DISK_BLOCK;  // or ranges would be rounded up
  std::mutex lock;
  Pages pages;
  FreeList pools[3];
  std::unordered_map<size_t, size_t> sizes;
  size_t live = 0, peak = 0;
};

Arena* arena = nullptr;

void release(void* pointer) { arena->give(pointer); }

void before_fork() {
  arena->lock.lock();
  arena->pages.trim(0);  // or the child would keep the old copy of each page that we reuse
}

void after_fork() { arena->lock.unlock(); }

void after_fork_in_child() {
  arena->enabled = false;
  arena->pages.set_ceiling(0);
  after_fork();
}

}  // namespace

extern "C" {

bool arena_install() {
  if (arena) return true;
  size_t ram = (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / PAGE + 1) * PAGE;
  size_t span = Arena::span(ram);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* mapping = mmap(nullptr, span + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) return false;
  char* base = reinterpret_cast<char*>((reinterpret_cast<size_t>(mapping) / PAGE + 1) * PAGE);
  madvise(base, span, MADV_HUGEPAGE);
  arena = new Arena(base, ram);
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
  c10::SetCPUAllocator(arena, /*priority=*/1);
  return c10::GetCPUAllocator() == arena;
}

// Idle pages go back to the system while more than this is in memory. At 0, so do new requests.
void arena_set_ceiling(size_t bytes) {
  std::lock_guard hold(arena->lock);
  arena->enabled = bytes > 0;
  arena->pages.set_ceiling(bytes);
}

size_t arena_live() {
  std::lock_guard hold(arena->lock);
  return arena->live;
}

size_t arena_resident() {
  std::lock_guard hold(arena->lock);
  return arena->pages.resident();
}

// The most bytes that were live since the last call.
size_t arena_take_peak() {
  std::lock_guard hold(arena->lock);
  return std::exchange(arena->peak, arena->live);
}
}
