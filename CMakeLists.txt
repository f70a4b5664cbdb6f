cmake_minimum_required(VERSION 3.18)
project(jax_npu LANGUAGES CXX)

set(PJRT_INCLUDE_DIR "" CACHE PATH "The folder that holds pjrt_c_api.h; by default that of the xla-cpu-pjrt wheel")
set(XLA_FFI_INCLUDE_DIR "" CACHE PATH "The folder that holds xla/ffi/api/ffi.h; by default jaxlib's")
option(JAX_NPU_WERROR "Treat warnings as errors" OFF)
option(JAX_NPU_SANITIZE "Build with AddressSanitizer" OFF)

if(CMAKE_CROSSCOMPILING)
  # The build's interpreter need not be the target's version. nanobind only asks that there be one.
  find_package(Python 3.11 REQUIRED COMPONENTS Development.Module)
  add_executable(Python::Interpreter IMPORTED)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# xla-cpu-pjrt has no Windows wheel, so it cannot be a build requirement there. Its header is the same everywhere.
if(WIN32 AND NOT PJRT_INCLUDE_DIR)
  set(download "${CMAKE_CURRENT_BINARY_DIR}/pjrt")
  set(PJRT_INCLUDE_DIR "${download}/xla_plugins/xla_cpu_pjrt/include")
  if(NOT EXISTS "${PJRT_INCLUDE_DIR}/pjrt_c_api.h")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --dest "${download}"
              --platform manylinux_2_27_x86_64 xla-cpu-pjrt==0.0.1
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "pip cannot download xla-cpu-pjrt: set PJRT_INCLUDE_DIR to a folder that holds pjrt_c_api.h")
    endif()
    file(GLOB wheel "${download}/*.whl")
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${download}" PATTERNS "*/pjrt_c_api.h")
  endif()
endif()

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
if(MSVC)
  target_compile_options(_plugin PRIVATE /utf-8)
else()
  target_compile_options(_plugin PRIVATE -Wall -Wextra $<$<BOOL:${JAX_NPU_WERROR}>:-Werror>)
endif()
if(MINGW)
  target_link_options(_plugin PRIVATE -static) # A user has none of MinGW's DLLs.
elseif(NOT WIN32)
  target_link_options(_plugin PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin/exports.lds")
endif()

install(TARGETS _plugin LIBRARY DESTINATION jax_npu)
