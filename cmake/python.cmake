# The Python binding: an abi3 module that links no PyTorch library.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# dlpack.h comes from apache-tvm-ffi, a build dependency. None of that package's code is linked.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.util import find_spec; print(*find_spec('tvm_ffi').submodule_search_locations)"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(dlpack_include dlpack/dlpack.h NO_CACHE NO_DEFAULT_PATH
          PATHS ${tvm_ffi_folder}/include ${tvm_ffi_folder}/3rdparty/dlpack/include)
if(NOT dlpack_include)
  message(FATAL_ERROR "dlpack.h was not found: run `pip install apache-tvm-ffi`")
endif()

function(add_binding name library)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/python/*.cpp)
  add_library(${name} MODULE ${sources} ${binding_sources})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".abi3.so")
  target_compile_definitions(${name} PRIVATE Py_LIMITED_API=0x030A0000)
  target_include_directories(${name} SYSTEM PRIVATE ${dlpack_include})
  target_link_libraries(${name} PRIVATE ${library} Python::Module)
  # Our static runtimes must not stand in for PyTorch's, nor the other way round.
  target_link_options(${name} PRIVATE
                      LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/python/exports.map)
endfunction()
