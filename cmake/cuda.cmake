# Finds nvcc and chooses the GPU architectures. Sets with_cuda.

set(with_cuda ${FUSENORM_CUDA})
if(FUSENORM_CUDA STREQUAL "AUTO")
  # Searched on every run, so that a kept build folder notices a newly installed nvcc.
  find_program(nvcc_program nvcc NO_CACHE NO_CMAKE_SYSTEM_PATH)
  if(nvcc_program OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
    set(with_cuda ON)
  else()
    set(with_cuda OFF)
    message(STATUS "fusenorm: nvcc is not on PATH, so only the CPU back end is built")
  endif()
endif()
if(NOT with_cuda)
  return()
endif()

# Before CMake tries the compiler, whose errors would not name the cause.
set(nvcc ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc)
list(GET nvcc 0 nvcc)
execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS_EQUAL 12.0)
  message(FATAL_ERROR "CUDA ${CMAKE_MATCH_1} (${nvcc}) cannot compile fusenorm. Put nvcc 12.8 or "
                      "later first on PATH, or set FUSENORM_CUDA=OFF for the CPU back end alone.")
endif()

# Unless told: this machine's GPUs, or Hopper where there are none. Each also gets PTX, which
# newer GPUs compile when they first load it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${capabilities}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(FILTER architectures EXCLUDE REGEX "^[1-7].$")  # the kernels need 8.0
  list(REMOVE_DUPLICATES architectures)
  if(failed OR NOT architectures)
    set(architectures 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to compile for")
endif()

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

function(configure_cuda_target target)
  string(REPLACE ";" " " listed "${CMAKE_CUDA_ARCHITECTURES}")
  target_compile_definitions(${target} PRIVATE FUSENORM_CUDA_ARCHITECTURES="${listed}")
  set(options -fmad=false -Xfatbin=-compress-all)
  if(FUSENORM_WERROR)
    list(APPEND options --Werror=all-warnings)
    if(listed STREQUAL "90")  # the architecture that the kernels are tuned for
      list(APPEND options -Xptxas=--warn-on-spills)
    endif()
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
