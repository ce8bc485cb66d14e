#!/bin/sh
# test_install.sh CASE: installs the build into a temporary prefix, and uses it as a user would.
# CTest sets BUILD, LIBDIR, VERSION, CMAKE, CC and CFLAGS.
set -eu

here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix=$scratch/prefix
library=$prefix/$LIBDIR/libepflow.so

fail() {
    echo "$*" >&2
    exit 1
}

skip() {
    echo "skipped: $*"
    exit 77
}

run_consumer() {
    printed=$(LD_LIBRARY_PATH=$prefix/$LIBDIR "$1")
    [ "$printed" = "$VERSION 3 1" ] || fail "the program printed '$printed', not '$VERSION 3 1'"
}

case_files() {
    soname=libepflow.so.0
    [ -f "$library.$VERSION" ] && [ -L "$prefix/$LIBDIR/$soname" ] && [ -L "$library" ] ||
        fail "the versioned library or one of its links is missing"
    readelf -d "$library" | grep SONAME | grep -qF "[$soname]" || fail "the soname is not $soname"
    diff -r "$here/../../include" "$prefix/include"
    for header in "$prefix"/include/epflow/*.h; do
        $CC -std=c11 -pedantic -Wall -Wextra -Werror -fsyntax-only -I"$prefix/include" -x c "$header"
    done
}

case_exports() {
    cat "$prefix"/include/epflow/*.h | tr '\n' ' ' | grep -o 'EPF_API [^(;#]*(' |
        grep -o 'epf_[a-z0-9_]*($' | tr -d '(' | sort >"$scratch/declared"
    nm -D --defined-only "$library" | awk '{print $3}' | sort >"$scratch/exported"
    grep -qx epf_version "$scratch/declared" || fail "the headers' functions were not found"
    diff "$scratch/declared" "$scratch/exported" ||
        fail "exports differ from the headers: < is only declared, > only exported"
}

# The C library comes as several files. A HIP build also needs HIP's runtime, which has no static form.
case_dependencies() {
    case $CFLAGS in *-fsanitize*) skip "a sanitizer's build needs its runtime" ;; esac
    readelf -d "$library" | sed -n 's/.*NEEDED.*\[\(.*\)\]/\1/p' >"$scratch/needed"
    grep -q '^libc\.' "$scratch/needed" || fail "libc is not among the libraries needed"
    if grep -Ev '^(lib(c|m|dl|rt|pthread|amdhip64)\.|ld-)' "$scratch/needed"; then
        fail "libepflow needs the libraries above, beyond libc"
    fi
    if ldd -r "$library" 2>&1 | grep 'undefined symbol'; then
        fail "libepflow needs symbols that libc lacks"
    fi
}

case_pkg_config() {
    command -v pkg-config >/dev/null || skip "pkg-config is not installed"
    export PKG_CONFIG_LIBDIR="$prefix/$LIBDIR/pkgconfig"
    pkg-config --exact-version="$VERSION" epflow || fail "pkg-config finds no epflow $VERSION"
    $CC $CFLAGS "$here/consumer/main.c" -o "$scratch/consumer" $(pkg-config --cflags --libs epflow)
    run_consumer "$scratch/consumer"
}

case_cmake_package() {
    "$CMAKE" -S "$here/consumer" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$prefix" \
        -DEPFLOW_VERSION="$VERSION"
    "$CMAKE" --build "$scratch/build"
    run_consumer "$scratch/build/consumer"
}

# The tree is moved before use, so that no installed file can get by with an absolute path.
DESTDIR= "$CMAKE" --install "$BUILD" --prefix "$scratch/first" >/dev/null
mv "$scratch/first" "$prefix"
"case_$1"
