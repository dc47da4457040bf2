// The Python module for warm steps: builds traces and intercepts ops.

#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include "export.h"

namespace torch::autograd {
TORCH_PYTHON_API PyObject* functionToPyObject(const snugfit::NodePointer&);
}

namespace snugfit {
namespace {

using Modes = c10::impl::TorchDispatchModeTLS;
using Name = std::pair<std::string, std::string>;  // of an op and of its overload

py::object in_python(const NodePointer& node) {
  return py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
}

// Calls the methods of a `WarmStep`, until it is closed.
struct PythonHost : Host {
  py::object owner, pack, unpack;
  py::list interrupts;
  Step* step = nullptr;

  template <class Result = void, class... Arguments>
  Result call(const char* method, Arguments&&... arguments) {
    py::gil_scoped_acquire python;
    bool was_busy = std::exchange(step->is_busy, true);
    auto restore = c10::make_scope_exit([&] { step->is_busy = was_busy; });
    return py::object(owner).attr(method)(arguments...).template cast<Result>();
  }

  void transfer(int at) override { call("transfer", at); }
  void run(int op, bool is_replay) override { call("run", op, is_replay); }
  void make_room(int64_t nbytes) override { call("make_room", nbytes); }
  std::string begin_backward(int64_t nbytes) override {
    return call<std::string>("begin_backward", nbytes);
  }
  bool is_interrupted() override { return PyList_GET_SIZE(interrupts.ptr()); }

  void deoptimize(const std::string& why, Node* node, const variable_list& gradients) override {
    py::gil_scoped_acquire python;
    if (!node) return call("deoptimize", why);
    call("deoptimize", why, in_python(owner_of(node)), gradients);
  }

  void all_released() override {
    py::gil_scoped_acquire python;
    py::error_scope pending;  // this runs in a destructor, perhaps while an exception unwinds
    try {
      py::object(owner).attr("all_released")();
    } catch (py::error_already_set& error) {
      if (error.matches(PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt();
      else
        error.discard_as_unraisable("snugfit");
    }
  }
};

PythonHost& host_of(Step& step) { return static_cast<PythonHost&>(*step.host); }

// Intercepting ops

struct Interception {
  std::shared_ptr<Step> step;
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> recorder;
};
thread_local Interception current;

enum class Treatment { KERNEL, VIEW, COMPOSITE };

Treatment treatment_of(const c10::OperatorHandle& op, Step& step) {
  if (step.expects(op)) return Treatment::KERNEL;
  thread_local ska::flat_hash_map<c10::OperatorHandle, Treatment> known[2];
  auto& table = known[step.device.is_cpu()];
  if (auto found = table.find(op); found != table.end()) return found->second;
  auto answer = Treatment(
      host_of(step).call<int>("treatment_of", op.schema().name(), op.schema().overload_name()));
  // Another library's op may be unloaded, and its handle be given to a new one.
  return op.schema().name().starts_with("aten::") ? table[op] = answer : answer;
}

void send_to_modes(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  bool is_popped = !Modes::stack_len();  // the recorder itself has passed this op on
  if (is_popped) Modes::push_non_infra_mode_onto_stack(current.recorder);
  auto pop = c10::make_scope_exit([&] { is_popped ? void(Modes::pop_stack()) : void(); });
  at::impl::MaybeSetTLSOnEntryGuard snapshot;
  op.redispatchBoxed(keys.add(DispatchKey::Python), stack);
}

bool has_subclass(const c10::OperatorHandle& op, const Stack& stack) {
  bool found = false;
  for_operands(torch::jit::last(stack, op.schema().arguments().size()),
               [&](const Tensor& t) { found |= t.key_set().has(DispatchKey::Python); });
  return found;
}

void intercept(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  DispatchKeySet below = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, KEY);
  Step* step = current.step.get();
  if (!step || c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python))
    return op.redispatchBoxed(below, stack);
  bool is_following = step->phase == Phase::FORWARD && !step->is_busy;
  // On older torch modes and subclasses come after this, and what they call does not come back.
  if (below.has(DispatchKey::Python)) {
    if (is_following && Modes::stack_len() == 1 && !has_subclass(op, *stack))
      return intercept(op, keys.remove(DispatchKey::Python), stack);
    if (is_following) step->host->deoptimize("it has a dispatch mode or a subclass", nullptr, {});
    return op.redispatchBoxed(below, stack);
  }
  if (!is_following) {
    // A guard that restores the thread's keys may have taken the modes' key away again.
    if (Modes::stack_len()) return send_to_modes(op, keys, stack);
    return op.redispatchBoxed(below, stack);
  }
  bool is_alone = Modes::stack_len() <= 1;
  Treatment treatment = is_alone ? treatment_of(op, *step) : Treatment::KERNEL;
  // Where autograd is off, as in inference mode, nothing has yet turned it into its parts.
  if (treatment == Treatment::COMPOSITE)
    return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
  if (treatment == Treatment::VIEW) {
    Bare bare;
    op.redispatchBoxed(below, stack);
    for_operands(torch::jit::last(*stack, op.schema().returns().size()),
                 [&](const Tensor& t) { step->track(t); });
    return;
  }
  std::string why = is_alone ? step->follow(op, keys, *stack) : "another dispatch mode is on";
  if (why.empty()) return;
  step->host->deoptimize(why, nullptr, {});
  send_to_modes(op, keys, stack);
}

void include(DispatchKeySet keys, bool on) {
  auto local = c10::impl::tls_local_dispatch_key_set();
  local.included_ = on ? local.included_ | keys : local.included_ - keys;
  c10::impl::_force_tls_local_dispatch_key_set(local);
}

// The recorder stays on the stack of modes, since some composite ops take other paths under one.
void enter(std::shared_ptr<Step> step) {
  current = {std::move(step), Modes::get_stack_at(0)};
  include(PYTHON_KEYS, false), include(DispatchKeySet(KEY), true);
}

void leave() {
  current = {};
  include(DispatchKeySet(KEY), false), include(PYTHON_KEYS, Modes::stack_len());
}

// A capsule is much cheaper to make than an instance of a bound class.
constexpr const char* CAPSULE = "snugfit.Packed";
using Held = std::shared_ptr<Packed>;

py::object wrapped(Held packed) {
  auto release = [](PyObject* it) { delete static_cast<Held*>(PyCapsule_GetPointer(it, CAPSULE)); };
  return py::reinterpret_steal<py::object>(
      PyCapsule_New(new Held(std::move(packed)), CAPSULE, release));
}

const Packed* unwrapped(py::handle item) {
  if (!PyCapsule_IsValid(item.ptr(), CAPSULE)) return nullptr;
  return static_cast<Held*>(PyCapsule_GetPointer(item.ptr(), CAPSULE))->get();
}

py::object pack(Step& step, py::handle tensor) {
  if (step.phase == Phase::FORWARD) {
    // A subclass has to come back with its class.
    if (THPVariable_CheckExact(tensor.ptr()))
      if (auto packed = step.pack(THPVariable_Unpack(tensor.ptr())))
        return wrapped(std::move(packed));
    step.host->deoptimize("autograd saves other tensors than in the trace", nullptr, {});
  }
  return host_of(step).pack(tensor);
}

py::object recorded(const Packed& it) {
  return it.recorded ? *static_cast<py::object*>(it.recorded.get()) : py::none();
}

py::object unpack(Step& step, py::handle item) {
  if (!unwrapped(item)) return host_of(step).unpack(item);
  const Packed& packed = *unwrapped(item);
  if (Tensor t = step.unpack(packed); t.defined()) return py::cast(std::move(t));
  if (!packed.recorded)
    step.host->deoptimize("a saved tensor is read where the plan does not expect it", nullptr, {});
  return host_of(step).unpack(recorded(packed));
}

// Returns a saved-tensor hook. Autograd calls it too often for pybind11's dispatch.
template <py::object (*hook)(Step&, py::handle)>
py::object as_function(std::shared_ptr<Step> step) {
  using Shared = std::shared_ptr<Step>;
  auto call = [](PyObject* self, PyObject* argument) -> PyObject* {
    try {
      auto& step = *static_cast<Shared*>(PyCapsule_GetPointer(self, nullptr));
      return hook(*step, argument).release().ptr();
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
      return nullptr;
    }
  };
  static PyMethodDef method{"hook", call, METH_O};
  py::capsule self(new Shared(std::move(step)), [](void* it) { delete static_cast<Shared*>(it); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

// Building a trace

c10::OperatorHandle op_named(const Name& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.first.c_str(), name.second.c_str());
}

// `given` has `...` where an argument has its default, and a placeholder for each operand.
TracedOp traced_op(const Name& name, const py::list& given, std::vector<Operand> operands) {
  TracedOp traced{op_named(name)};
  for (const c10::Argument& argument : traced.op.schema().arguments()) {
    py::handle item = given[traced.arguments.size()];
    bool is_number = !THPVariable_Check(item.ptr()) && !item.is_none() &&
                     argument.type()->isSubtypeOf(c10::OptionalType::ofTensor());
    if (item.is(py::ellipsis()))
      traced.arguments.push_back(argument.default_value().value());
    else if (is_number)
      traced.arguments.emplace_back(0);
    else
      traced.arguments.push_back(torch::jit::toIValue(item, argument.real_type(), argument.N()));
  }
  size_t at = 0;
  for_operands(traced.arguments, [&](const Tensor& t) {
    Operand& operand = operands.at(at++);
    operand.strides = c10::DimVector(t.strides()), operand.dtype = t.scalar_type(),
    operand.device = t.device();
    operand.is_contiguous = t.is_contiguous(), operand.is_dense = t.is_non_overlapping_and_dense();
  });
  traced.arguments =
      with_operands(std::move(traced.arguments), [](const Tensor&) { return dummy(); });
  traced.operands = std::move(operands);
  traced.settings = current_settings(), traced.has_gradients = at::GradMode::is_enabled();
  return traced;
}

// Python knows a storage by the address of its implementation.
Storage storage_at(uintptr_t key) {
  return Storage(
      c10::intrusive_ptr<StorageImpl>::reclaim_copy(reinterpret_cast<StorageImpl*>(key)));
}

std::vector<Storage> allocate_all(const std::vector<int64_t>& sizes, c10::Device device) {
  std::vector<Storage> made;
  for (int64_t nbytes : sizes)
    made.push_back(at::empty({nbytes}, at::dtype(at::kByte).device(device)).storage());
  return made;
}

Step::Keys keys_of(const py::iterable& keys) {
  Step::Keys found;
  for (py::handle key : keys) found.insert(static_cast<StorageImpl*>(PyLong_AsVoidPtr(key.ptr())));
  return found;
}

void define_trace(py::module_& module) {
  py::class_<Operand>(module, "Operand")
      .def(py::init([](int buffer, int external, bool is_read, bool is_logged, int watch,
                       std::vector<int64_t> sizes) {
        return Operand{buffer, external, is_read, is_logged, Watch(watch), c10::DimVector(sizes)};
      }));
  py::class_<TracedOp>(module, "TracedOp")
      .def(py::init(&traced_op))
      .def("match",
           [](TracedOp& op, const std::vector<int>& ways) {
             for (int way : ways) op.matching.push_back(Match(way));
           })
      .def("add_change",
           [](TracedOp& op, int operand, int buffer, bool keeps_snapshot) {
             op.changes.push_back({operand, buffer, keeps_snapshot});
           })
      .def("take_generator",
           [](TracedOp& op, const Name& overload, int position) {
             op.with_generator = op_named(overload), op.generator_position = position;
           })
      .def_readwrite("results", &TracedOp::results)
      .def_readwrite("planned", &TracedOp::planned)
      .def_readwrite("allocates", &TracedOp::allocates)
      .def_readwrite("is_replayed_later", &TracedOp::is_replayed_later)
      .def_readwrite("is_exact", &TracedOp::is_exact)
      .def_readwrite("needs_python", &TracedOp::needs_python);
  py::class_<Trace, std::shared_ptr<Trace>>(module, "Trace")
      .def(py::init<>())
      .def("add_op", [](Trace& trace, const TracedOp& op) { trace.ops.push_back(op); })
      .def("add_save", [](Trace& trace, int position,
                          int buffer) { trace.saves.push_back({position, buffer}); })
      .def("add_step", [](Trace& trace, int action,
                          int subject) { trace.steps.emplace_back(Action(action), subject); })
      .def_readwrite("logged_as", &Trace::logged_as)
      .def_readwrite("nodes", &Trace::nodes)
      .def_readwrite("edges", &Trace::edges)
      .def_readwrite("node_count", &Trace::node_count)
      .def_readwrite("outputs", &Trace::outputs)
      .def_readwrite("buffer_bytes", &Trace::buffer_bytes)
      .def_readwrite("external_bytes", &Trace::external_bytes)
      .def_readwrite("return_op", &Trace::return_op)
      .def_readwrite("loss_op", &Trace::loss_op)
      .def_readwrite("complaint", &Trace::complaint);
}

void define_step(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  module.def("allocate_all", &allocate_all, Unlocked());
  module.def("recorded",
             [](py::object item) { return unwrapped(item) ? recorded(*unwrapped(item)) : item; });
  py::class_<Step, std::shared_ptr<Step>>(module, "Step")
      .def(py::init([](std::shared_ptr<Trace> trace, c10::Device device, py::object owner,
                       py::object pack, py::object unpack, py::list interrupts,
                       uintptr_t fragmentation_test) {
        std::shared_ptr<PythonHost> host(new PythonHost, delete_in_python<PythonHost>);
        auto step = std::make_shared<Step>(std::move(trace), host, device);
        host->owner = owner, host->pack = pack, host->unpack = unpack,
        host->interrupts = interrupts;
        host->step = step.get();
        step->is_nearly_full = reinterpret_cast<bool (*)(int, size_t)>(fragmentation_test);
        return step;
      }))
      .def("classify",
           [](Step& step, py::iterable weights, py::iterable inputs, py::iterable shared) {
             step.weights = keys_of(weights), step.inputs = keys_of(inputs),
             step.shared = keys_of(shared);
           })
      .def("add_pages",
           [](Step& step, const std::vector<std::pair<int, uintptr_t>>& pages) {
             for (auto [buffer, key] : pages) step.add_page(buffer, storage_at(key));
           })
      .def("enter", &enter)
      .def_static("leave", &leave)
      .def_property_readonly("pack", &as_function<pack>)
      .def_property_readonly("unpack", &as_function<unpack>)
      .def("owns", [](Step& step, const Tensor& t) { return step.slot_of(t) != NONE; })
      .def("run_pending", &Step::run_pending, Unlocked())
      .def("finish", &Step::finish, Unlocked())
      .def("pause", &Step::pause, Unlocked())
      .def("worth_storing", &Step::worth_storing)
      .def("is_unsaved_input", &Step::is_unsaved_input)
      .def("last_node", [](Step& step) { return in_python(step.last_node()); })
      .def("guarded",
           [](Step& step, int at) {
             const Guard& guard = step.guards[at];
             return guard.layout.on(guard.storage);
           })
      .def("take",
           [](Step& step, int buffer) -> std::optional<Tensor> {
             if (step.phase == Phase::FORWARD) step.hide(buffer);
             const Storage& storage = step.buffers[buffer].storage;
             return storage ? std::optional(bytes_of(storage)) : std::nullopt;
           })
      .def("put",
           [](Step& step, int buffer, uintptr_t key) {
             step.buffers[buffer].storage = storage_at(key);
           })
      .def("in_memory", &Step::in_memory)
      .def("lacks_save", &Step::lacks_save)
      .def("stop", &Step::stop, Unlocked())
      .def("close",
           [](Step& step) {
             step.close();
             host_of(step).owner = py::none();
           })
      .def_property_readonly("logged", [](Step& step) { return step.log.size(); })
      .def_property_readonly("saves", [](Step& step) { return step.saves.load(); })
      .def_readonly("replays", &Step::replays)
      .def_readwrite("is_in_pass", &Step::is_in_pass)
      .def_readonly("is_busy", &Step::is_busy)
      .def_readonly("first_sequence", &Step::first_sequence);
  py::class_<Export>(module, "Export")
      .def(py::init<std::shared_ptr<Step>, bool>())
      .def("arguments", &Export::arguments)
      .def("operand", &Export::operand)
      .def("results", &Export::results)
      .def("snapshot", &Export::snapshot)
      .def("guards", &Export::guards)
      .def("repack", &Export::repack)
      .def("visible", &Export::visible)
      .def("outputs", &Export::outputs);
}

}  // namespace
}  // namespace snugfit

PYBIND11_MODULE(snugfit_warm, module) {
  // It does nothing in a thread that has not called `enter`, so it stays for good.
  auto* library = new torch::Library(torch::Library::IMPL, "_", snugfit::KEY, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&snugfit::intercept>());
  snugfit::define_trace(module);
  snugfit::define_step(module);
}
