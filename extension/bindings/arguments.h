// A Python call's arguments, read as a key to its plan and the memory of its tensors.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>

#include "core/strided.h"

namespace nb = nanobind;

namespace nbdist {

// All that the checks of a call can depend on: each tensor's dtype, shape and device, and each
// other value.
using Key = SmallVector<uint64_t, 40>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const uint64_t word : key) hash = (hash ^ word) * 0x9e3779b97f4a7c15 + (hash >> 32);
    return hash;
  }
};

// What torch's types are, which the extension learns at run time since it does not link to torch.
struct Types {
  // `constants` are the classes whose instances never change, and so count by their identity.
  Types(nb::handle tensor, nb::handle parameter, nb::tuple constants);

  nb::object tensor, parameter, is_neg;
  nb::tuple constants;
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

// A small strided tensor on the CPU, with room for its values in order.
struct Staged {
  size_t place;  // Among the tensors.
  Strided tensor;
  std::unique_ptr<Byte[]> room;
};

// It keeps alive every object that it has noted. Use it only with the GIL.
class Arguments {
 public:
  explicit Arguments(const Types& types) : types_(types) {}
  Arguments(const Arguments&) = delete;
  ~Arguments();

  // False for what no plan can take, such as a sparse tensor or an object that may change.
  bool add(PyObject* value);
  void add_identity(PyObject* object);

  Key key;
  SmallVector<PyObject*, 8> identities;  // A key is good only while these live.
  SmallVector<PyObject*, 4> tensors;     // Each once, however often it was passed.
  Spans spans;                           // Their memory, or their room.
  std::vector<Staged> staged;

 private:
  bool add_tensor(PyObject* tensor);

  const Types& types_;
};

}  // namespace nbdist
