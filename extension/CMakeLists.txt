cmake_minimum_required(VERSION 3.24)
project(nbdist LANGUAGES NONE)

set(NBDIST_CUDA ON CACHE STRING "Build the CUDA kernels: ON if nvcc is found, OFF, or REQUIRED")
option(NBDIST_REQUIRED "Fail where the extension would be left out" OFF)
set(NBDIST_SANITIZE "" CACHE STRING "Build only the stress test, with these sanitizers")

macro(leave_out reason)
  if(NBDIST_REQUIRED)
    message(FATAL_ERROR "The extension cannot be built: ${reason}.")
  endif()
  message(WARNING "nbdist will use gloo in place of its extension: ${reason}.")
  return()
endmacro()

include(CheckLanguage)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  leave_out("it needs Linux")
endif()
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  leave_out("no C++ compiler was found")
endif()
enable_language(CXX)
if(NOT "cxx_std_17" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  leave_out("the compiler does not know C++17")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static CACHE STRING "Static, or Shared to use the one that is loaded")
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

add_library(protocol STATIC
  host/algorithms.cpp host/control_block.cpp host/collectives.cpp host/cpu_device.cpp host/group.cpp
  host/point_to_point.cpp host/process.cpp host/rounds.cpp host/segment.cpp host/waiting.cpp
  cuda/emulated_runtime.cpp cuda/gpu_device.cpp cuda/gpu_memory.cpp)
find_package(Threads REQUIRED)
target_link_libraries(protocol PUBLIC Threads::Threads)
# Buffers are read as many types, and every rank must round alike.
target_compile_options(protocol PRIVATE
  -fno-strict-aliasing -ffp-contract=off -fopenmp-simd -Wall -Wextra)

if(NBDIST_SANITIZE)
  target_compile_options(protocol PUBLIC -O1 -g1 -fsanitize=${NBDIST_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(protocol PUBLIC -fsanitize=${NBDIST_SANITIZE})
  add_executable(stress tests/stress.cpp)
  target_link_libraries(stress PRIVATE protocol)
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_Development.Module_FOUND)
  leave_out("Python's headers were not found")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# The bindings keep to Python's limited API, and use the stable ABI when `wheel.py-api` asks for it.
# A wheel has its own C++ library, so it must not share nanobind's state with other extensions.
nanobind_add_module(_native NOMINSIZE STABLE_ABI NB_DOMAIN nbdist
  bindings/arguments.cpp bindings/ledger.cpp bindings/module.cpp bindings/plan.cpp
  bindings/shortcuts.cpp)
target_link_libraries(_native PRIVATE protocol)
install(TARGETS _native LIBRARY DESTINATION nbdist)

include(cuda/find_nvcc.cmake)
if(NBDIST_HAS_NVCC)
  add_library(gpu STATIC cuda/runtime.cu)
  target_compile_options(gpu PRIVATE --threads=0 --fmad=false)
  target_link_libraries(gpu PRIVATE protocol ${CMAKE_DL_LIBS})
  target_link_libraries(_native PRIVATE gpu)
  # Our CUDA runtime must never be mistaken for torch's, which may be another version.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
elseif(NBDIST_CUDA STREQUAL "REQUIRED")
  message(FATAL_ERROR "The CUDA kernels cannot be built, for the reason above.")
else()
  target_sources(_native PRIVATE cuda/not_built.cpp)
endif()
