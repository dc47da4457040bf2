// One card's physical pages and the addresses that they are mapped at, through CUDA's virtual
// memory management API.
//
// Each page is mapped once in the slab, and again in each stitched block that has used it. Mapping
// is slow, so a stitched mapping is kept for the next block of its size. Two mappings of a page are
// coherent from one kernel to the next, which is all that reusing freed memory needs.

#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <list>
#include <unordered_map>

#include "heap.h"

namespace snugfit {

// Found through the runtime, so that building needs no driver library.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  cudaDriverEntryPointQueryResult status;
  C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, &status));
  TORCH_CHECK(found && status == cudaDriverEntryPointSuccess, "the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(found);
}

#define SNUGFIT_DRIVER(name)                                        \
  [] {                                                              \
    static auto* function = driver_function<decltype(name)>(#name); \
    return function;                                                \
  }()

#define SNUGFIT_DRIVER_CHECK(name, ...)                                            \
  do {                                                                             \
    CUresult result = SNUGFIT_DRIVER(name)(__VA_ARGS__);                           \
    TORCH_CHECK(result == CUDA_SUCCESS, #name " failed with error ", int(result)); \
  } while (false)

struct Mapping {
  Extents extents;
  CUdeviceptr base;  // of its first page
  size_t span;
  bool in_use = false;
  size_t last_use = 0;

  CUdeviceptr address() const { return base + extents.front().start % PAGE; }
};

class VirtualMemory {
 public:
  VirtualMemory(c10::DeviceIndex device, size_t slab_span)
      : device_(device), span_((1 + STITCHED_PER_SLAB) * slab_span) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
    size_t granularity = 0;
    SNUGFIT_DRIVER_CHECK(cuMemGetAllocationGranularity, &granularity, &properties_,
                         CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    TORCH_CHECK(granularity && PAGE % granularity == 0, "this card's pages are ", granularity,
                " bytes");
    // A process may be allowed fewer addresses. Then mappings are dropped more often.
    while (SNUGFIT_DRIVER(cuMemAddressReserve)(&base_, span_, PAGE, 0, 0) != CUDA_SUCCESS) {
      span_ = round_up(span_ / 2, PAGE);
      TORCH_CHECK(span_ >= 2 * slab_span, "the CUDA driver has no addresses to reserve");
    }
    addresses_.give(slab_span, span_ - slab_span);
    allow(device);
  }

  bool contains(const void* pointer) const { return CUdeviceptr(pointer) - base_ < span_; }
  CUdeviceptr in_slab(size_t offset) const { return base_ + offset; }

  // Returns false, and changes nothing, if the card is full.
  bool create(Extent pages) {
    size_t done = 0;
    CUresult result = CUDA_SUCCESS;
    while (done < pages.size && (result = create_page(pages.start + done)) == CUDA_SUCCESS)
      done += PAGE;
    if (result == CUDA_SUCCESS) result = grant(base_ + pages.start, pages.size);
    if (result != CUDA_SUCCESS) destroy({pages.start, done});
    return had_room(result);
  }

  // No kernel may still use them, and no stitched mapping.
  void destroy(Extent pages) {
    unmap(base_ + pages.start, pages.size);
    for (size_t page = pages.start; page < pages.end(); page += PAGE) {
      SNUGFIT_DRIVER_CHECK(cuMemRelease, handles_.extract(page).mapped());
    }
  }

  std::list<Mapping>& mappings_of(size_t size) { return mappings_[size]; }

  // Returns null, and changes nothing, if there are no addresses left or the card is full.
  Mapping* map(const Extents& extents, size_t size) {
    size_t span = round_up(extents.front().start % PAGE + size, PAGE),
           start = addresses_.take(span);
    if (start == FreeList::FULL) return nullptr;
    size_t done = 0;
    CUresult result = CUDA_SUCCESS;
    for (Extent extent : extents) {
      for (size_t page = round_down(extent.start, PAGE); page < extent.end() && !result;
           page += PAGE) {
        result = SNUGFIT_DRIVER(cuMemMap)(base_ + start + done, PAGE, 0, handles_.at(page), 0);
        if (result == CUDA_SUCCESS) done += PAGE;
      }
    }
    if (result == CUDA_SUCCESS) result = grant(base_ + start, span);
    if (result != CUDA_SUCCESS) {
      unmap(base_ + start, done);
      addresses_.give(start, span);
    }
    return had_room(result) ? &mappings_[size].emplace_back(Mapping{extents, base_ + start, span})
                            : nullptr;
  }

  // Unmaps the idle stitched mappings that were last used before `time`. No kernel may still use
  // them.
  void drop_mappings(size_t time) {
    for (auto& [size, mappings] : mappings_) {
      mappings.remove_if([&](const Mapping& mapping) {
        if (mapping.in_use || mapping.last_use >= time) return false;
        unmap(mapping.base, mapping.span);
        addresses_.give(mapping.base - base_, mapping.span);
        return true;
      });
    }
    std::erase_if(mappings_, [](const auto& entry) { return entry.second.empty(); });
  }

  // Lets a card's kernels read and write all of this memory, now and later.
  void allow(c10::DeviceIndex device) {
    auto is_it = [&](const CUmemAccessDesc& entry) { return entry.location.id == device; };
    if (std::any_of(access_.begin(), access_.end(), is_it)) return;
    access_.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    auto share = [&](CUdeviceptr address, size_t size) {
      TORCH_CHECK_WITH(OutOfMemoryError, had_room(grant(address, size)),
                       "no room to map memory for a peer");
    };
    for (auto [page, handle] : handles_) share(base_ + page, PAGE);
    for (auto& [size, mappings] : mappings_) {
      for (const Mapping& mapping : mappings) share(mapping.base, mapping.span);
    }
  }

 private:
  // A step finds its mappings again only if all have addresses, and that of a long context maps
  // some forty times the card.
  static constexpr size_t STITCHED_PER_SLAB = 64;

  static bool had_room(CUresult result) {
    TORCH_CHECK(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY,
                "the CUDA driver could not map memory: error ", int(result));
    return result == CUDA_SUCCESS;
  }

  CUresult create_page(size_t page) {
    CUmemGenericAllocationHandle handle;
    if (CUresult failure = SNUGFIT_DRIVER(cuMemCreate)(&handle, PAGE, &properties_, 0))
      return failure;
    if (CUresult failure = SNUGFIT_DRIVER(cuMemMap)(base_ + page, PAGE, 0, handle, 0)) {
      SNUGFIT_DRIVER(cuMemRelease)(handle);
      return failure;
    }
    handles_[page] = handle;
    return CUDA_SUCCESS;
  }

  CUresult grant(CUdeviceptr address, size_t size) {
    return SNUGFIT_DRIVER(cuMemSetAccess)(address, size, access_.data(), access_.size());
  }

  // CUDA promises to unmap only what one call has mapped.
  void unmap(CUdeviceptr address, size_t size) {
    for (size_t done = 0; done < size; done += PAGE)
      SNUGFIT_DRIVER_CHECK(cuMemUnmap, address + done, PAGE);
  }

  const c10::DeviceIndex device_;
  size_t span_;
  CUmemAllocationProp properties_{};
  CUdeviceptr base_ = 0;
  FreeList addresses_;
  std::vector<CUmemAccessDesc> access_;
  std::unordered_map<size_t, CUmemGenericAllocationHandle> handles_;  // by offset in the slab
  std::unordered_map<size_t, std::list<Mapping>> mappings_;           // by the size of their block
};

}  // namespace snugfit
