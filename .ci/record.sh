# Which slow stages have passed, and on which files. A fresh checkout has no base commit to compare
# with, so .ci/passed/STAGE holds a hash of the files that the stage covered when it last passed.

kernel_files="ffi/CMakeLists.txt ffi/exact_flags.cmake ffi/handlers ffi/kernels ffi/simd
  jaxquant/_backends/cpu tools/build_kernels.sh"
declare -A covered=(
  [arm]="$kernel_files tools/test_on_arm.sh"
  [avx512]="$kernel_files tools/test_emulated_avx512.sh tests/helpers/emulated_avx512.h"
  [sanitizers]="$kernel_files tools/sanitize.sh tests/helpers/guard_pages.cc tests/helpers/guard_pages.py"
  [packaging]="pyproject.toml .gitignore ffi/CMakeLists.txt ffi/exact_flags.cmake
    jaxquant/_backends/choice.py jaxquant/_backends/cpu/library.py examples/quickstart.py
    tools/check_packaging.sh"
)

# Of their names and contents, committed or not. It is empty for a stage that always runs.
hash_of_covered_files() {
  [ -n "${covered[$1]:-}" ] || return 0
  local paths=(${covered[$1]}) file
  # A path that has moved would cover nothing from then on.
  ls -d "${paths[@]}" > /dev/null || return
  git ls-files -z --cached --others --exclude-standard "${paths[@]}" | LC_ALL=C sort -zu |
    while IFS= read -rd '' file; do [ ! -e "$file" ] || sha256sum "$file"; done |
    sha256sum | cut -d ' ' -f 1
}

has_passed() {
  [ -s ".ci/passed/$1" ] && [ "$(< ".ci/passed/$1")" = "$(hash_of_covered_files "$1")" ]
}

# record_pass STAGE HASH, with the hash from before the stage ran.
record_pass() {
  [ -z "$2" ] || { mkdir -p .ci/passed && echo "$2" > ".ci/passed/$1"; }
}
