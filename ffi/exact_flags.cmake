# Keeps a builder's own flags from changing the arithmetic, or the processors that a build runs on.

# They are removed, not countered: at link time, GCC 12 answers -Ofast with code that makes the
# whole process flush subnormals, and no later flag undoes -march=native.
set(inexact_flags
    "^--?(Ofast|optimize=fast|f?fast-math|f?unsafe-math|f?finite-math|fassociative-math|freciprocal-math)"
    "^-f(no-signed-zeros|no-trapping-math|no-honor-|approx-func|cx-limited-range|excess-precision)"
    "^-f(fp-|denormal-fp-math|single-precision-constant)|^-fp-model=")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|aarch64|arm64")
  # Each build names its own instructions, and the library chooses one at run time.
  list(APPEND inexact_flags "^-m")
endif()
list(JOIN inexact_flags "|" inexact_flags)
set(harmless_flags
    "^-m(64|tune=|abi=|cmodel=|macos|llvm|branch-protection|shstk|tls-|(no-)?(omit-leaf|outline-atomics))")

string(TOUPPER "${CMAKE_BUILD_TYPE}" build_type)
foreach(variable
        CMAKE_CXX_COMPILER_ARG1 CMAKE_CXX_FLAGS CMAKE_CXX_FLAGS_${build_type}
        CMAKE_MODULE_LINKER_FLAGS CMAKE_MODULE_LINKER_FLAGS_${build_type})
  string(REGEX MATCHALL "[^ \t\n]+" flags "${${variable}}")
  set(dropped ${flags})
  list(FILTER dropped INCLUDE REGEX "${inexact_flags}")
  list(FILTER dropped EXCLUDE REGEX "${harmless_flags}")
  if(dropped)
    list(REMOVE_ITEM flags ${dropped})
    list(JOIN flags " " ${variable})
    list(JOIN dropped " " dropped)
    message(WARNING "jaxquant's kernels must be exact and portable, so they ignore: ${dropped}")
  endif()
endforeach()

# A wrapper or a response file can still bring such flags.
separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_COMPILER_ARG1} ${CMAKE_CXX_FLAGS}")
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" ${flags} -dM -E -x c++ /dev/null
                OUTPUT_VARIABLE macros COMMAND_ERROR_IS_FATAL ANY)
if(macros MATCHES "__FAST_MATH__|__FINITE_MATH_ONLY__ 1|__GCC_IEC_559 0|__FLT_EVAL_METHOD__ 2")
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} is set to fast math, which would make the kernels "
                      "wrong. Name a compiler without it in CXX.")
endif()
