// The cache of plans, and the Python functions that look in it first.
#pragma once

#include <nanobind/nanobind.h>

namespace nbdist {

void bind_shortcuts(nanobind::module_& module);

}  // namespace nbdist
