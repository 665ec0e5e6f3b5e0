cmake_minimum_required(VERSION 3.20)
project(jaxquant_kernels LANGUAGES CXX)
include(CheckCXXCompilerFlag)

option(JAXQUANT_WERROR "Treat warnings as errors" OFF)

# jaxlib is only located, not imported, so this also works when cross-compiling.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "from importlib.metadata import distribution as d; j = d('jaxlib'); print(j.locate_file('jaxlib/include'), j.version, sep=';', end='')"
  OUTPUT_VARIABLE jaxlib COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_headers)
list(GET jaxlib 1 jaxlib_version)
# pip installs jaxlib in a new folder for each build, which would defeat a compiler cache.
set(xla_headers "${CMAKE_CURRENT_BINARY_DIR}/include")
file(COPY "${jaxlib_headers}/xla/ffi/api" DESTINATION "${xla_headers}/xla/ffi")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The loops are vectorized and specialized by hand. -O3 would copy them again, for no gain.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
include(exact_flags.cmake)
include_directories(.)
add_compile_options(
  -Wall -Wextra "$<$<BOOL:${JAXQUANT_WERROR}>:-Werror>"
  -ffp-contract=off # A product and a sum round separately, unless the code says fma.
  -fno-math-errno # Lets the scalar build inline its rounding functions.
  -fno-strict-aliasing # Scratch memory holds floats and integers in turn.
)

file(GLOB handlers CONFIGURE_DEPENDS handlers/*.cc)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS kernels/*.cc)
# These are compiled once more for each extension that brings a dot-product instruction.
file(GLOB integer_products CONFIGURE_DEPENDS kernels/products/integer*.cc
     kernels/products/offsets.cc kernels/products/parameters.cc)
add_library(jaxquant_kernels MODULE ${handlers})
target_include_directories(jaxquant_kernels SYSTEM PRIVATE "${xla_headers}")
target_compile_definitions(jaxquant_kernels PRIVATE JQ_JAXLIB_VERSION="${jaxlib_version}")
target_compile_options(jaxquant_kernels PRIVATE -ftree-vectorize) # For the few loops in handlers.
# A package of its own, which Python finds even where a source folder hides the installed jaxquant.
install(TARGETS jaxquant_kernels DESTINATION jaxquant_kernels)

# NVRTC compiles the GPU's kernels at their first use, so the wheel has their source and a launcher.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_library(jaxquant_cuda MODULE cuda/launch.cc)
  target_include_directories(jaxquant_cuda SYSTEM PRIVATE "${xla_headers}")
  target_link_libraries(jaxquant_cuda PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS jaxquant_cuda DESTINATION jaxquant_kernels)
  install(DIRECTORY cuda DESTINATION jaxquant_kernels FILES_MATCHING PATTERN "*.h")
endif()

# Compiles `sources` over simd/<simd>.h into the namespace `name`. Further arguments are flags.
function(add_build name simd sources)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE JQ_BUILD=${name} JQ_SIMD_HEADER="simd/${simd}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(jaxquant_kernels PRIVATE ${name})
endfunction()

# This build has no specialized loops, and Clang would report the helpers that only those use.
add_build(scalar scalar "${kernels}" "$<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-unused-function>")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_build(avx2 avx2 "${kernels}" ${avx2})
  add_build(avx512 avx512 "${kernels}" ${avx512})
  add_build(avx512_vnni avx512 "${integer_products}" ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavxvnni compiler_has_avx_vnni)
  if(compiler_has_avx_vnni)
    add_build(avx2_vnni avx2 "${integer_products}" ${avx2} -mavxvnni)
    target_compile_definitions(jaxquant_kernels PRIVATE JQ_HAS_AVX2_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass hoists so many loads that the sums no longer fit in registers.
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
  # It also notes that GCC 9 passed some classes otherwise. None leaves the library.
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>")
  add_build(neon neon "${kernels}")
  add_build(neon_dotprod neon "${integer_products}" -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm compiler_has_i8mm)
  if(compiler_has_i8mm)
    add_build(neon_i8mm neon "${integer_products}" -march=armv8.2-a+dotprod+i8mm)
    target_compile_definitions(jaxquant_kernels PRIVATE JQ_HAS_NEON_I8MM)
  endif()
endif()
