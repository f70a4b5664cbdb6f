cmake_minimum_required(VERSION 3.18)
project(jax_npu LANGUAGES CXX)

set(PJRT_INCLUDE_DIR "" CACHE PATH "The folder that holds pjrt_c_api.h; by default that of the xla-cpu-pjrt wheel")
set(XLA_FFI_INCLUDE_DIR "" CACHE PATH "The folder that holds xla/ffi/api/ffi.h; by default jaxlib's")
option(JAX_NPU_WERROR "Treat warnings as errors" OFF)
option(JAX_NPU_SANITIZE "Build with AddressSanitizer" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Asks the build's Python where a package is, without importing it.
function(find_headers variable package folder)
  if(NOT ${variable})
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
      OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(failed)
      message(FATAL_ERROR "The Python package ${package} is not installed: install it, or set ${variable}")
    endif()
    set(${variable} "${root}/${folder}" PARENT_SCOPE)
  endif()
endfunction()
find_headers(PJRT_INCLUDE_DIR xla_plugins xla_cpu_pjrt/include)
find_headers(XLA_FFI_INCLUDE_DIR jaxlib include)

# BUILD.bazel has the same glob.
file(GLOB sources CONFIGURE_DEPENDS plugin/*.cc plugin/python/*.cc)
if(JAX_NPU_SANITIZE)
  add_compile_options(-fsanitize=address -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address)
endif()
nanobind_add_module(_plugin NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_compile_features(_plugin PRIVATE cxx_std_17)
target_include_directories(_plugin SYSTEM PRIVATE "${PJRT_INCLUDE_DIR}" "${XLA_FFI_INCLUDE_DIR}")
target_link_libraries(_plugin PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(NOT MSVC)
  target_compile_options(_plugin PRIVATE -Wall -Wextra $<$<BOOL:${JAX_NPU_WERROR}>:-Werror>)
endif()
if(NOT WIN32)
  target_link_options(_plugin PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.lds")
endif()

install(TARGETS _plugin LIBRARY DESTINATION jax_npu)
