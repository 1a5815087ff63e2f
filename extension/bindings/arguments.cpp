#include "bindings/arguments.h"

namespace nbdist {
namespace {

constexpr size_t kLongestKey = 4096;
constexpr uint64_t kLowAddresses = uint64_t(1) << 40;
constexpr size_t kMostStagedBytes = 256 * 1024;  // torch copies more as quickly.

// Each value's words begin with one of these, or with an address, and none is so small.
enum Mark : uint64_t { kInteger, kList, kTuple, kTensor, kSameTensor, kStrided };

// The start of DLPack's DLPackExchangeAPI, version 1.
struct ExchangeApi {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

// The address of a view whose storage has been freed is only its offset, and so a low one.
bool is_freed(nb::handle tensor, const Byte* data, size_t width) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  return address < kLowAddresses &&
         (!address || address == nb::cast<size_t>(tensor.attr("storage_offset")()) * width);
}

}  // namespace

Types::Types(nb::handle tensor_type, nb::handle parameter_type, nb::tuple constant_types)
    : tensor(nb::borrow(tensor_type)),
      parameter(nb::borrow(parameter_type)),
      is_neg(tensor.attr("is_neg")),
      constants(std::move(constant_types)) {
  const nb::object capsule = tensor.attr("__dlpack_c_exchange_api__");
  const auto* api =
      static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) throw nb::python_error();
  describe = api->major == 1 ? api->describe : nullptr;
}

Arguments::~Arguments() {
  for (PyObject* object : identities) Py_DECREF(object);
  for (PyObject* tensor : tensors) Py_DECREF(tensor);
}

void Arguments::add_identity(PyObject* object) {
  key.push_back(reinterpret_cast<uintptr_t>(object));
  identities.push_back(Py_NewRef(object));
}

bool Arguments::add(PyObject* value) {
  const nb::handle type(Py_TYPE(value));
  if (type.is(types_.tensor) || type.is(types_.parameter)) return add_tensor(value);
  if (value == Py_None || PyBool_Check(value)) {
    key.push_back(reinterpret_cast<uintptr_t>(value));
    return true;
  }
  if (PyLong_CheckExact(value)) {
    int overflow;
    key.push_back(kInteger);
    key.push_back(PyLong_AsLongLongAndOverflow(value, &overflow));
    return !overflow;
  }
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
    const bool is_list = PyList_CheckExact(value);
    const auto item = is_list ? PyList_GetItem : PyTuple_GetItem;
    key.push_back(is_list ? kList : kTuple);
    key.push_back(Py_SIZE(value));
    for (Py_ssize_t i = 0; i < Py_SIZE(value); ++i) {
      if (key.size() > kLongestKey || !add(item(value, i))) return false;
    }
    return true;
  }
  if (PyUnicode_Check(value)) return add_identity(value), true;
  for (const nb::handle constant : types_.constants) {
    if (type.is(constant)) return add_identity(value), true;
  }
  return false;
}

bool Arguments::add_tensor(PyObject* tensor) {
  if (const auto same = std::find<PyObject* const*>(tensors.begin(), tensors.end(), tensor);
      same != tensors.end()) {
    key.push_back(kSameTensor);
    key.push_back(same - tensors.begin());
    return true;
  }
  tensors.push_back(Py_NewRef(tensor));
  // First, since it lets other threads run. Only complex tensors have the conjugate bit.
  const nb::object negated =
      nb::steal(PyObject_Vectorcall(types_.is_neg.ptr(), &tensor, 1, nullptr));
  nb::dlpack::dltensor view;
  if (negated.ptr() != Py_False || !types_.describe || types_.describe(tensor, &view) != 0) {
    PyErr_Clear();  // Such as a sparse one.
    return false;
  }
  if (view.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex)) return false;
  key.push_back(kTensor);
  key.push_back(uint64_t(view.device.device_type) << 32 | uint32_t(view.device.device_id));
  key.push_back(uint64_t(view.ndim) << 32 | view.dtype.lanes << 16 | view.dtype.bits << 8 |
                view.dtype.code);
  int64_t count = 1;
  bool in_order = true;
  for (int dim = view.ndim - 1; dim >= 0; count *= view.shape[dim--]) {
    key.push_back(view.shape[dim]);
    in_order &= view.shape[dim] == 1 || view.strides[dim] == count;
  }
  const size_t width = view.dtype.bits * view.dtype.lanes / 8, bytes = count * width;
  Byte* data = count ? static_cast<Byte*>(view.data) + view.byte_offset : nullptr;
  if (count && is_freed(tensor, data, width)) return false;
  if (count && !in_order) {
    const bool on_cpu = view.device.device_type == nb::device::cpu::value;
    if (!on_cpu || bytes > kMostStagedBytes || !Strided::takes(width)) return false;
    key.push_back(kStrided);
    staged.push_back({spans.size(), Strided(data, width, view.ndim, view.shape, view.strides),
                      std::unique_ptr<Byte[]>(new Byte[bytes])});
    data = staged.back().room.get();
  }
  spans.push_back({data, bytes});
  return true;
}

}  // namespace nbdist
