// Hands a tensor from the thread and stream that load it to those that use it.
//
//            clear_                record_tensor
//   (new) ---------->  away  ---------------------->  recorded (holds the event)
//                       ^  \---- fail_ ----> failed       |
//                       +------------- clear_ ------------+
//
// sync_device_ blocks its thread while the tensor is away, and its stream until the event.
// fallback.py is the same in Python.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string_view>

namespace {

using at::Tensor;

// Lives inside the tensor, so it follows identity rather than address, and dies with it.
struct Residency : c10::BackendMeta {
  Tensor home;  // the host copy, while the tensor points elsewhere
  bool away = false;
  std::shared_ptr<c10::Event> event;
  std::string failure;

  // An alias such as detach() is another tensor, with no residency of its own.
  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>&) const override {
    return {};
  }
};

std::mutex mutex;
std::condition_variable changed;

Residency* find(const Tensor& self) {
  return dynamic_cast<Residency*>(self.unsafeGetTensorImpl()->get_backend_meta());
}

Residency& reset(const Tensor& self) {
  auto state = c10::make_intrusive<Residency>();
  self.unsafeGetTensorImpl()->set_backend_meta(state);
  return *state;
}

Tensor home_of(const Tensor& self) {
  Residency* state = find(self);
  return state && state->home.defined() ? state->home : self.variable_data();
}

bool same_device(c10::Device a, c10::Device b) {
  return a.type() == b.type() && (!a.has_index() || !b.has_index() || a.index() == b.index());
}

c10::Stream current_stream(c10::Device device) {
  c10::impl::VirtualGuardImpl backend(device.type());
  return backend.getStream(device.has_index() ? device : backend.getDevice());
}

// Keeps the host memory of a mapped view alive. Its address also marks such storages.
void release_mapped(void* host) { delete static_cast<c10::Storage*>(host); }

bool mapped(const Tensor& self) {
  return self.has_storage() && self.storage().data_ptr().get_deleter() == &release_mapped;
}

bool is_cuda_host(const Tensor& self) {
  std::lock_guard lock(mutex);
  return mapped(self);
}

void record_tensors(at::TensorList selves, at::TensorList news, c10::Device device) {
  TORCH_CHECK(selves.size() == news.size(), "record_tensor: ", selves.size(), " tensors but ", news.size(), " copies");
  std::shared_ptr<c10::Event> event;
  if (!device.is_cpu()) {
    event = std::make_shared<c10::Event>(device.type());
    event->record(current_stream(device));
  }
  std::lock_guard lock(mutex);
  for (size_t i = 0; i < selves.size(); ++i) {
    if (mapped(selves[i])) continue;
    TORCH_CHECK(same_device(news[i].device(), device), "record_tensor: the copy is on ", news[i].device(), ", not on ", device);
    TORCH_CHECK(news[i].sizes() == selves[i].sizes(), "record_tensor: the copy has shape ", news[i].sizes(), ", not ", selves[i].sizes());
  }
  for (size_t i = 0; i < selves.size(); ++i) {
    const Tensor& self = selves[i];
    // Empty tensors have no address to share.
    if (mapped(self) || (self.numel() > 0 && self.const_data_ptr() == news[i].const_data_ptr())) continue;
    Tensor home = home_of(self);
    self.set_data(news[i]);
    Residency& state = reset(self);
    state.home = std::move(home);
    state.event = event;
  }
  changed.notify_all();
}

void record_tensor(const Tensor& self, const Tensor& copy, c10::Device device) { record_tensors({self}, {copy}, device); }

// From Python, queueing each copy takes twice as long, on the thread that should be launching kernels.
void upload_(at::TensorList selves, at::TensorList news, std::optional<c10::Stream> stream, bool fence) {
  TORCH_CHECK(selves.size() == news.size(), "upload_: ", selves.size(), " tensors but ", news.size(), " copies");
  if (stream && fence) {
    c10::Event launched(stream->device_type());
    launched.record(current_stream(stream->device()));
    launched.block(*stream);
  }
  c10::OptionalStreamGuard guard(stream);
  for (size_t i = 0; i < selves.size(); ++i) {
    news[i].copy_(selves[i], /*non_blocking=*/true);
    record_tensor(selves[i], news[i], news[i].device());
  }
}

// The dispatcher has released the GIL, so a Python loader thread runs while this waits.
const Tensor& sync_device_(const Tensor& self, c10::Device device, double timeout, std::string_view name) {
  std::unique_lock lock(mutex);
  bool settled = changed.wait_for(lock, std::chrono::duration<double>(timeout), [&] {
    Residency* state = find(self);
    if (mapped(self) || (state && !state->failure.empty())) return true;
    return !(state && state->away) && same_device(self.device(), device);
  });
  TORCH_CHECK(settled, "timed out after ", timeout, " s waiting for ", name, " to be loaded on ", device);
  Residency* state = find(self);
  if (!state) return self;
  TORCH_CHECK(state->failure.empty(), "loading ", name, " failed: ", state->failure);
  // The event stays until clear_, so that every consumer stream gets its wait.
  auto event = state->event;
  lock.unlock();
  if (event) event->block(current_stream(device));
  return self;
}

const Tensor& sync_tensor_(const Tensor& self, const Tensor& other, double timeout, std::string_view name) {
  return sync_device_(self, other.device(), timeout, name);
}

void clear_(const Tensor& self) {
  Tensor copy;  // freed after the lock, since that may need the GIL
  std::lock_guard lock(mutex);
  if (mapped(self)) return;
  copy = self.variable_data();
  self.set_data(home_of(self));
  reset(self).away = true;
}

void fail_(const Tensor& self, std::string_view cause) {
  std::lock_guard lock(mutex);
  Residency* state = find(self);
  (state ? *state : reset(self)).failure = std::string(cause);
  changed.notify_all();
}

// The driver is loaded by the time that a tensor is pinned, so no CUDA header or library is linked.
void* device_address(void* host) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  TORCH_CHECK(driver, "cuda_host: the CUDA driver is not loaded");
  auto lookup = reinterpret_cast<int (*)(void**, void*, unsigned)>(dlsym(driver, "cuMemHostGetDevicePointer_v2"));
  void* address = nullptr;
  int status = lookup ? lookup(&address, host, 0) : -1;
  dlclose(driver);
  TORCH_CHECK(status == 0, "cuda_host: the GPU cannot address this host memory (CUDA error ", status, ")");
  return address;
}

Tensor cuda_host(const Tensor& self) {
  if (mapped(self)) return self.variable_data();
  TORCH_CHECK(self.is_cpu(), "cuda_host: the tensor is on ", self.device(), ", not in host memory");
  c10::Storage host = self.storage();
  c10::Device device(c10::kCPU);
  void* address = host.mutable_data();
  if (at::detail::getCUDAHooks().hasCUDA()) {
    c10::impl::VirtualGuardImpl backend(c10::kCUDA);
    device = backend.getDevice();
    if (host.nbytes() > 0) {
      // Pinning the whole storage keeps any strides and offset valid.
      Tensor bytes = self.new_empty({0}, self.options().dtype(c10::kByte)).set_(host);
      host = bytes.pin_memory().storage();
      backend.queryStream(backend.getDefaultStream(device));  // gives this thread a context
      address = device_address(host.mutable_data());
    }
  }
  c10::Storage storage({}, host.nbytes(), c10::DataPtr(address, new c10::Storage(host), &release_mapped, device));
  Tensor empty = self.new_empty({0}, self.options().device(device)).detach();
  return empty.set_(storage, self.storage_offset(), self.sizes(), self.strides());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(headrace, m) {
  m.def("record_tensor(Tensor(a!) self, Tensor new, Device device) -> ()", record_tensor);
  m.def("record_tensor.many(Tensor(a!)[] self, Tensor[] new, Device device) -> ()", record_tensors);
  m.def("upload_(Tensor(a!)[] self, Tensor(b!)[] new, Stream? stream, bool fence) -> ()", upload_);
  m.def("sync_device_(Tensor(a!) self, Device device, float timeout=600., str name='a tensor') -> Tensor(a!)", sync_device_);
  m.def("sync_tensor_(Tensor(a!) self, Tensor other, float timeout=600., str name='a tensor') -> Tensor(a!)", sync_tensor_);
  m.def("clear_(Tensor(a!) self) -> ()", clear_);
  m.def("fail_(Tensor(a!) self, str cause) -> ()", fail_);
  m.def("cuda_host(Tensor self) -> Tensor", cuda_host);
  m.def("is_cuda_host(Tensor self) -> bool", is_cuda_host);
}
